"""Small decoders with random weights, spelled as the exporters spell them, and ONNX Runtime's logits for them."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

from tests.language.vocabularies import SIZE, folder_files

HEADS, KEY_HEADS, HEAD, LAYERS = 4, 2, 16, 2
WIDTH = HEADS * HEAD

_MASK = """
    length = Shape<start=1>(attention_mask)
    total = Squeeze(length)
    keys = Range(zero, total, one)
    held = Shape<start=2, end=3>(past_key_values_0_key)
    past = Squeeze(held)
    count = Shape<start=1>(input_ids)
    new = Squeeze(count)
    steps = Range(zero, new, one)
    places = Add(steps, past)
    queries = Unsqueeze(places, second)
    causal = LessOrEqual(keys, queries)
    flags = Cast<to=9>(attention_mask)
    real = Unsqueeze(flags, middle)
    visible = And(causal, real)
    mask = Where(visible, nothing, hidden)
"""
_SPELLED = """
    q4@ = Reshape(q@, in_heads)
    k4@ = Reshape(k@, in_heads)
    v4@ = Reshape(v@, in_heads)
    qt@ = Transpose<perm=[0,2,1,3]>(q4@)
    kt@ = Transpose<perm=[0,2,1,3]>(k4@)
    vt@ = Transpose<perm=[0,2,1,3]>(v4@)
    present_@_key = Concat<axis=2>(past_key_values_@_key, kt@)
    present_@_value = Concat<axis=2>(past_key_values_@_value, vt@)
    k5@ = Unsqueeze(present_@_key, third)
    v5@ = Unsqueeze(present_@_value, third)
    ke@ = Expand(k5@, repeats)
    ve@ = Expand(v5@, repeats)
    kr@ = Reshape(ke@, all_heads)
    vr@ = Reshape(ve@, all_heads)
    ks@ = Transpose<perm=[0,1,3,2]>(kr@)
    scores@ = MatMul(qt@, ks@)
    capped@ = CAP(scores@)
    masked@ = Add(capped@, mask)
    weights@ = Softmax(masked@)
    mixed@ = MatMul(weights@, vr@)
    back@ = Transpose<perm=[0,2,1,3]>(mixed@)
    y@ = Reshape(back@, in_rows)
"""
_LENGTHS = """
    sums = ReduceSum<keepdims=0>(attention_mask, second)
    lasts = Sub(sums, one)
    last_keys = Cast<to=6>(lasts)
    shape = Shape(attention_mask)
    length = Gather(shape, one)
    total = Cast<to=6>(length)
"""
_GROUPED = f"""
    y@, present_@_key, present_@_value = com.microsoft.GroupQueryAttention
        <num_heads={HEADS}, kv_num_heads={KEY_HEADS}, do_rotary=1, local_window_size=WINDOW>
        (q@, k@, v@, past_key_values_@_key, past_key_values_@_value, last_keys, total, cos, sin)
"""
# A state with no time axis, and one that keeps only the last three tokens.
_RECURRENT = """
    running = CumSum(x0, one)
    summed = Add(running, past_sum)
    present_sum = Slice(summed, last, far, second)
    joined = Concat<axis=1>(past_recent, x0)
    present_recent = Slice(joined, last_three, far, second)
    top = Add(x2, summed)
"""


def decoder(kind, inputs=""):
    """`kind` is "spelled", "capped", "merged", "recurrent", "grouped" or "half". `inputs` declares further ones.

    In "counted" and "merged and counted", a token's result depends on how many were fed with it.
    """
    rng = np.random.default_rng(0)
    shapes = {"table": (SIZE, WIDTH), "positions": (400, WIDTH), "head": (WIDTH, SIZE), "bias": (SIZE,)}
    shapes |= {"cos": (400, HEAD // 2), "sin": (400, HEAD // 2)}
    inputs += "int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids"
    outputs = f"float[batch, new, {SIZE}] logits"
    body = "words = Gather(table, input_ids) where = Gather(positions, position_ids) x0 = Add(words, where)"
    body += _LENGTHS if kind == "grouped" else _MASK
    for n in range(LAYERS):
        shapes |= {f"wq{n}": (WIDTH, WIDTH), f"wk{n}": (WIDTH, KEY_HEADS * HEAD), f"wv{n}": (WIDTH, KEY_HEADS * HEAD)}
        layer = " ".join(f"{x}@ = MatMul(x@, w{x}@)" for x in "qkv") + (_GROUPED if kind == "grouped" else _SPELLED)
        layer = layer.replace("CAP", "Tanh" if kind == "capped" else "Identity").replace("WINDOW", ["-1", "20"][n])
        body += f"{layer} x{n + 1} = Add(x@, y@) ".replace("@", str(n))
        for part in ("key", "value"):
            size = "kv_cache_dim" if kind == "grouped" else HEAD
            inputs += f", float[batch, {KEY_HEADS}, past, {size}] past_key_values_{n}_{part}"
            outputs += f", float[batch, {KEY_HEADS}, total, {size}] present_{n}_{part}"
    if kind == "recurrent":
        inputs += f", float[batch, 1, {WIDTH}] past_sum, float[batch, recent, {WIDTH}] past_recent"
        outputs += f", float[batch, 1, {WIDTH}] present_sum, float[batch, kept, {WIDTH}] present_recent"
    if kind.startswith("merged"):  # the branch with a past has no causal mask
        inputs += ", bool[1] use_cache_branch"
        branches = (
            f"{name}_branch = {name} () => (bool[b, 1, ?, t] {name}_mask) {{ {name}_mask = {mask} }}"
            for name, mask in (("then", "Identity(real)"), ("else", "And(causal, real)"))
        )
        body = body.replace("visible = And(causal, real)", f"visible = If<{', '.join(branches)}>(use_cache_branch)")
    counted = "number = Cast<to=1>(new) top = Mul(x2, number)"
    body += _RECURRENT if kind == "recurrent" else counted if kind.endswith("counted") else "top = Identity(x2)"
    body += " product = MatMul(top, head) logits = Add(product, bias)"
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    text = f"{header} decoder ({inputs}) => ({outputs}) {{ {body} }}"
    model = parser.parse_model(text.replace("float[", "float16[") if kind == "half" else text)
    constants = {name: rng.normal(0, 0.3 if name[0] in "tpcs" else 0.12, x).astype("f") for name, x in shapes.items()}
    constants |= {"nothing": np.float32(0), "hidden": np.float32(-np.inf), "zero": 0, "one": 1, "middle": [1, 2]}
    constants |= {"second": [1], "third": [2], "last": [-1], "last_three": [-3], "far": [2**62]}
    constants |= {"in_heads": [0, 0, -1, HEAD], "in_rows": [0, 0, WIDTH], "all_heads": [0, HEADS, -1, HEAD]}
    constants |= {"repeats": [1, 1, HEADS // KEY_HEADS, 1, 1]}
    if kind == "half":
        constants |= {name: constants[name].astype(np.float16) for name in (*shapes, "nothing", "hidden")}
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(x), k) for k, x in constants.items() if k in used)
    return model


def write_export(folder, kind, file="model.onnx", inputs=""):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(decoder(kind, inputs), folder / file)
    files = {"config.json": {"vocab_size": SIZE, "max_position_embeddings": 400}}
    files["generation_config.json"] = {"top_k": 7}
    if kind == "grouped":
        names = {
            "inputs": {"past_key_names": "past_key_values_%d_key"},
            "outputs": {"present_key_names": "present_%d_key"},
        }
        sizes = {"vocab_size": SIZE, "context_length": 400, "decoder": {"filename": file, "head_size": HEAD, **names}}
        files = {"genai_config.json": {"model": sizes, "search": {"top_k": 7}}}
    for name, contents in (folder_files("llama") | files).items():
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")
    return folder


def write_stateful(folder):
    """As optimum-intel does: each past becomes a variable that starts empty, and is gathered by `beam_idx`."""
    import openvino as ov
    from openvino import opset13 as ops
    from openvino._offline_transformations import apply_make_stateful_transformation

    file = write_export(folder, "spelled") / "model.onnx"
    model = ov.Core().read_model(file)
    file.unlink()
    beams = ops.parameter([-1], np.int32, name="beam_idx")
    beams.output(0).get_tensor().set_names({"beam_idx"})
    model.add_parameters([beams])
    pairs = {x.any_name: x.any_name.replace("past_key_values", "present") for x in model.inputs if "past" in x.any_name}
    for name in pairs:
        readers, gathered = model.input(name).get_target_inputs(), ops.gather(model.input(name), beams, 0)
        for reader in readers:
            reader.replace_source_output(gathered.output(0))
    for node in model.get_ops():  # it also hides with a finite number, and looks each key up in the attention mask
        if node.get_type_name() == "Select":
            flags = ops.convert(model.input("attention_mask"), "boolean")
            keys = ops.range(0, ops.gather(ops.shape_of(flags), 1, 0), 1, "i64")
            causal = node.input_value(0).get_node().input_value(0)
            node.input(0).replace_source_output(ops.logical_and(causal, ops.gather(flags, keys, 1)).output(0))
            node.input(2).replace_source_output(ops.constant(np.float32(-65504)).output(0))
    apply_make_stateful_transformation(model, pairs)
    batch = ops.gather(ops.shape_of(model.input("input_ids")), [0], 0)
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            shape = ops.concat([batch, ops.constant(np.array([KEY_HEADS, 0, HEAD]))], 0)
            node.set_arguments([ops.broadcast(ops.constant(np.float32(0)), shape)])
    model.validate_nodes_and_infer_types()
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    return folder


def expected_logits(kind, tokens):
    """From one pass with an empty past."""
    session = onnxruntime.InferenceSession(decoder(kind).SerializeToString())
    places = np.arange(len(tokens))[None]
    feeds = {"input_ids": [tokens], "attention_mask": np.ones_like(places), "position_ids": places}
    feeds |= {"past_sum": np.zeros((1, 1, WIDTH), "f"), "past_recent": np.zeros((1, 0, WIDTH), "f")}
    feeds |= {"use_cache_branch": [False]}
    empty = np.zeros((1, KEY_HEADS, 0, HEAD), "f")
    return session.run(["logits"], {x.name: np.array(feeds.get(x.name, empty)) for x in session.get_inputs()})[0][0]
