"""GreedySearch and BeamSearch around tiny decoders, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.formats.onnx.helpers import Fixed, Varying, assert_close, one_node, oracle, real, run

WORDS, PAD, END = 12, 6, 3
TABLES = {"embedding": real(WORDS, 4), "places": real(30, 4), "head": real(4, WORDS, scale=1.5)}
TABLES |= {f"axis{n}": np.int64([n]) for n in range(4)}
PROMPTS = Varying(np.int32([[5, 7, 2], [PAD, 4, 9], [1, 1, 8]]), (0, 1))
PAST = "float[b, 1, past, 4]"


def graph(text):
    made = onnx.parser.parse_graph(text)
    used = {name for node in made.node for name in node.input}
    made.initializer.extend(numpy_helper.from_array(x, name) for name, x in TABLES.items() if name in used)
    return made


def gpt():
    """Its logits depend on the positions, and on all of the past that the mask shows."""
    return graph(f"""gpt (int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask,
        float[2, b, 1, past, 4] past_0) => (float[b, s, {WORDS}] logits, float[2, b, 1, t, 4] present_0) {{
        e = Gather(embedding, input_ids)  p = Gather(places, position_ids)  x = Add(e, p)
        k0 = Unsqueeze(x, axis1)  k = Unsqueeze(k0, axis0)  kv = Concat <axis = 0> (k, k)
        present_0 = Concat <axis = 3> (past_0, kv)  all = ReduceMean(present_0, axis0)  keys = Squeeze(all, axis0)
        rows = Squeeze(keys, axis1)  m0 = Cast <to = 1> (attention_mask)  m = Unsqueeze(m0, axis1)
        seen = MatMul(m, rows)  h0 = Add(x, seen)  h = Sin(h0)  logits = MatMul(h, head) }}""")


def _step(tokens, past):
    joined = "Concat <axis = 2> (past_{}_self_0, k)" if past else "Identity(k)"
    return f"""x = Gather(embedding, {tokens})  k = Unsqueeze(x, axis1)
        present_key_self_0 = {joined.format("key")}  present_value_self_0 = {joined.format("value")}
        own = ReduceSum <keepdims = 0> (present_key_self_0, axis2)
        other = ReduceSum <keepdims = 0> ({"past" if past else "present"}_key_cross_0, axis2)
        h0 = Sum(x, own, other)  h = Sin(h0)  logits = MatMul(h, head)"""


def _pair(stem, kind):
    return f"{PAST} {stem}_key_{kind}_0, {PAST} {stem}_value_{kind}_0"


def encoder_decoder(whisper=False, first_step=True):
    mask = "" if whisper else "int32[b, n] encoder_attention_mask,"
    inputs = f"{'float[b, n, 4]' if whisper else 'int32[b, n]'} encoder_input_ids, {mask}"
    encoding = "encoder_hidden_states = Sin(encoder_input_ids)"
    if not whisper:
        encoding = """e = Gather(embedding, encoder_input_ids)  m0 = Cast <to = 1> (encoder_attention_mask)
            m = Unsqueeze(m0, axis2)  encoder_hidden_states = Mul(e, m)"""
    encoding += " present_key_cross_0 = Unsqueeze(encoder_hidden_states, axis1)"
    encoding += " present_value_cross_0 = Neg(present_key_cross_0)"
    logits, cross = f"float[b, s, {WORDS}] logits", _pair("present", "cross").replace("past", "n")
    encoder = f"encoder ({inputs.rstrip(',')}) => ({cross}) {{ {encoding} }}"
    if first_step:
        encoder = f"""encoder ({inputs} int32[b, s] decoder_input_ids) => ({logits},
            float[b, n, 4] encoder_hidden_states, {_pair("present", "self").replace("past", "s")}, {cross})
            {{ {encoding} {_step("decoder_input_ids", False)} }}"""
    decoder = f"""decoder (int32[b, 1] input_ids, {mask} {_pair("past", "self")},
        {_pair("past", "cross").replace("past,", "n,")}) => (float[b, 1, {WORDS}] logits,
        {_pair("present", "self").replace("past", "t")}) {{ {_step("input_ids", True)} }}"""
    return {
        "encoder": graph(encoder),
        "decoder": graph(decoder),
        "model_type": 1 + whisper,
        "decoder_start_token_id": 1,
    }


def search(name, op, *inputs, outputs, **attributes):
    attributes = {"decoder": gpt(), "eos_token_id": END, "pad_token_id": PAD} | attributes
    return pytest.param(*one_node(f"com.microsoft.{op}", *inputs, outputs=outputs, **attributes), id=name)


def beams(name, *extra, x=PROMPTS, op="BeamSearch", count=3, shortest=1, penalty=1.0, **attributes):
    counts = [np.int32([n]) for n in (11, shortest, count, min(count, 2))]
    return search(name, op, x, *counts, np.float32([0.8]), np.float32([penalty]), *extra, outputs=2, **attributes)


ALLOWED, FIRST_ALLOWED = np.int32(np.arange(WORDS) != PAD), np.int32(real(3, WORDS) > -0.5)
CASES = [
    search("greedy", "GreedySearch", PROMPTS, np.int32([12]), None, None, ALLOWED, outputs=1),
    search("greedy, all ending at once", "GreedySearch", PROMPTS, Fixed(np.int32([9])), None, None,
           np.int32(np.arange(WORDS) == END), outputs=1),
    search("greedy with rules", "GreedySearch", PROMPTS, np.int32([14]), np.int32([8]), np.float32([1.4]), ALLOWED,
           FIRST_ALLOWED, np.int32([[1, 0, 1]] * 3), outputs=1, no_repeat_ngram_size=2),
    beams("GPT"),
    beams("one beam", count=1, init_decoder=gpt()),
    beams("rules", ALLOWED, FIRST_ALLOWED, shortest=6, penalty=1.3, no_repeat_ngram_size=3, early_stopping=1),
    beams("T5", **encoder_decoder()),
    beams("T5 whose encoder gives no logits", **encoder_decoder(first_step=False)),
    beams("Whisper", None, None, None, np.int32([[1, 5], [1, 7]]), np.int32([0]), x=real(2, 5, 4),
          op="WhisperBeamSearch", **encoder_decoder(whisper=True)),
]  # fmt: skip


def check(model, feeds, backend):
    expected = oracle(model, feeds)
    if len(expected) == 1:  # once all sequences have ended, its GreedySearch leaves the rest uninitialized
        generated = expected[0][:, PROMPTS.array.shape[1] :]
        generated[:, np.maximum.accumulate((generated == PAD).all(0))] = PAD
    assert_close(run(model, feeds, backend), expected)


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_as_onnxruntime(model, feeds):
    check(model, feeds, "reference")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feeds"), CASES[2::4])
def test_compiled(model, feeds):
    check(model, feeds, "native")
