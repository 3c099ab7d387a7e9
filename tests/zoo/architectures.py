"""The zoo's networks: for each, a class of transformers, the inputs that it takes, and what makes it small."""

from dataclasses import dataclass, field

VOCABULARY = 96

# Each of these replaces the whole number of that name in a configuration that has one.
SMALL = {
    name: size
    for size, names in {
        2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
            num_encoder_layers num_key_value_heads num_experts_per_tok num_conv_pos_embedding_groups""",
        4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads
            num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts rotary_dim""",
        6: "sliding_window num_queries",
        8: "head_dim d_kv d_head",
        16: "num_conv_pos_embeddings",
        32: """hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim projection_dim
            pooler_hidden_size output_hidden_size input_embedding_size output_embedding_size""",
        48: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner dff
            moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size""",
        VOCABULARY: "vocab_size decoder_vocab_size",
        128: "max_position_embeddings n_positions max_seq_len",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Inputs:
    """Each tensor is a kind of content and a shape. A name in a shape is a free size, and has three values in `sizes`.

    A network is exported at the first of them.
    """

    tensors: dict[str, tuple]
    sizes: dict[str, tuple[int, int, int]]
    arguments: dict[str, object] = field(default_factory=dict)
    has_past: bool = False

    def shape(self, axes, case):
        sizes = {"batch": (2, 1, 3), **self.sizes}
        return tuple(sizes[axis][case] if isinstance(axis, str) else axis for axis in axes)


@dataclass(frozen=True)
class Architecture:
    model_class: str
    inputs: Inputs
    settings: dict[str, object]
    fixed_weights: dict[str, float]

    @property
    def name(self):
        return self.model_class.removesuffix("Model") + "+past" * self.inputs.has_past


def each(model_classes, inputs, fixed_weights=None, **settings):
    return [Architecture(model_class, inputs, settings, fixed_weights or {}) for model_class in model_classes.split()]


TOKENS = {"input_ids": ("tokens", "batch", "length")}
MASK = {"attention_mask": ("right mask", "batch", "length")}
TARGET = {"decoder_input_ids": ("tokens", "batch", "target")}
LENGTHS = {"length": (11, 5, 37)}
TARGETS = {"target": (7, 1, 13)}
NO_CACHE = {"use_cache": False}


def sound(name, *axes, lengths, **arguments):
    return Inputs({name: ("normal", "batch", *axes)}, {"length": lengths}, arguments)


def masked_sound(name, *axes, lengths):
    return Inputs({name: ("normal", "batch", *axes), **MASK}, {"length": lengths})


def transcribed(name, *axes, lengths):
    return Inputs({name: ("normal", "batch", *axes), **TARGET}, {"length": lengths, **TARGETS}, NO_CACHE)


WAVE = masked_sound("input_values", "length", lengths=(4000, 1777, 9001))
UNMASKED_WAVE = sound("input_values", "length", lengths=(4000, 1777, 9001))
CODEC_WAVE = sound("input_values", 1, "length", lengths=(2000, 777, 4801))
SPOKEN_TEXT = Inputs({**TOKENS, **MASK}, LENGTHS)
# All the strided convolutions stay, since the formula for the number of frames is part of what is tested.
WAVE_ENCODER = {"conv_dim": (16,) * 7}
CODEC = {"num_filters": 4, "codebook_size": 32, "codebook_dim": 32}

SPEECH = [
    *each("Wav2Vec2ForCTC WavLMModel HubertModel UniSpeechModel", WAVE, **WAVE_ENCODER),
    *each("SEWModel SEWDModel", WAVE, conv_dim=(16,) * 13),
    *each("EncodecModel", CODEC_WAVE, **CODEC, target_bandwidths=[1.5]),
    *each(
        "DacModel",
        CODEC_WAVE,
        encoder_hidden_size=4,
        decoder_hidden_size=32,
        n_codebooks=2,
        codebook_size=32,
        downsampling_ratios=[2, 4, 5, 8],
    ),
    *each(
        "MimiModel",
        CODEC_WAVE,
        **CODEC,
        num_quantizers=3,
        vector_quantization_hidden_dimension=32,
        upsample_groups=32,
        num_key_value_heads=4,
    ),
    *each(
        "FastSpeech2ConformerModel",
        Inputs(TOKENS, {**LENGTHS, "batch": (1, 1, 1)}),
        num_mel_bins=16,
        encoder_linear_units=48,
        decoder_linear_units=48,
        speech_decoder_postnet_units=16,
        duration_predictor_channels=16,
        energy_predictor_channels=16,
        pitch_predictor_channels=16,
        speech_decoder_postnet_layers=2,
        encoder_num_attention_heads=2,
        decoder_num_attention_heads=2,
        fixed_weights={"duration_predictor.linear.bias": 1.2},  # so that a token lasts a few frames
    ),
    *each(
        "VitsModel",
        SPOKEN_TEXT,
        flow_size=16,
        spectrogram_bins=17,
        upsample_initial_channel=32,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        prior_encoder_num_flows=2,
        prior_encoder_num_wavenet_layers=2,
        duration_predictor_num_flows=2,
        depth_separable_num_layers=2,
        speaking_rate=0.3,
        noise_scale=0.0,
        noise_scale_duration=0.0,
    ),
    *each("Wav2Vec2ConformerModel", WAVE, **WAVE_ENCODER),
    *each("WhisperModel", transcribed("input_features", 80, 60, lengths=()), max_source_positions=30),
    *each("Data2VecAudioModel", UNMASKED_WAVE, **WAVE_ENCODER, num_conv_pos_embeddings=2),
    *each(
        "UniSpeechSatForXVector",
        sound("input_values", "length", lengths=(8000, 6777, 12001)),
        **WAVE_ENCODER,
        tdnn_dim=(16,) * 5,
        xvector_output_dim=16,
        do_stable_layer_norm=True,
        feat_extract_norm="layer",
    ),
    *each("Wav2Vec2BertModel", masked_sound("input_features", "length", 160, lengths=(21, 8, 90))),
    *each("Speech2TextModel", transcribed("input_features", "length", 80, lengths=(41, 18, 90)), conv_channels=32),
    *each(
        "MoonshineModel",
        transcribed("input_values", "length", lengths=(4000, 1777, 9001)),
        encoder_num_hidden_layers=2,
        decoder_num_hidden_layers=2,
        encoder_num_attention_heads=4,
        decoder_num_attention_heads=4,
        encoder_num_key_value_heads=4,
        decoder_num_key_value_heads=4,
    ),
    *each("SpeechT5ForSpeechToText", transcribed("input_values", "length", lengths=(4000, 1777, 9001)), **WAVE_ENCODER),
    *each(
        "SpeechT5HifiGan",
        sound("spectrogram", "length", 80, lengths=(9, 4, 23)),
        upsample_initial_channel=32,
        upsample_rates=[4, 4],
        upsample_kernel_sizes=[8, 8],
        resblock_kernel_sizes=[3, 7],
        resblock_dilation_sizes=[[1, 3], [1, 5]],
    ),
    *each(
        "ParakeetEncoder",
        masked_sound("input_features", "length", 80, lengths=(81, 30, 170)),
        subsampling_conv_channels=8,
        num_key_value_heads=4,
    ),
    *each("ASTModel", sound("input_values", 46, 36, lengths=()), max_length=46, num_mel_bins=36),
]

TEXT = Inputs({**TOKENS, **MASK}, LENGTHS)
UNMASKED_TEXT = Inputs(TOKENS, LENGTHS)
LAID_OUT_TEXT = Inputs({**TOKENS, "bbox": ("boxes", "batch", "length", 4), **MASK}, LENGTHS)

ENCODERS = [
    *each("BertModel RobertaModel DistilBertModel AlbertModel ElectraModel MPNetModel RoFormerModel", TEXT),
    *each("ConvBertModel NystromformerModel IBertModel XLMModel NomicBertModel EuroBertModel", TEXT),
    *each("DebertaModel", TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]),
    *each("DebertaV2Model", TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8),
    *each("ModernBertModel", TEXT, local_attention=8),
    *each("MobileBertModel", TEXT, intra_bottleneck_size=16, num_feedforward_networks=2),
    *each("SqueezeBertModel", TEXT),
    *each("EsmModel", TEXT, vocab_size=VOCABULARY, pad_token_id=1, mask_token_id=2, position_embedding_type="rotary"),
    *each("LongformerModel", TEXT, attention_window=4),
    *each("BigBirdModel", TEXT, attention_type="original_full"),
    *each("FunnelModel", Inputs({**TOKENS, **MASK}, {"length": (12, 7, 37)}), block_sizes=[1, 1]),
    *each("XLNetModel", TEXT, use_mems_eval=False),
    *each("FNetModel", UNMASKED_TEXT),
    *each("CanineModel", Inputs({**TOKENS, **MASK}, {"length": (16, 9, 37)}), num_hash_buckets=128),
    *each("LayoutLMModel", LAID_OUT_TEXT, max_2d_position_embeddings=128),
    *each("LiltModel", LAID_OUT_TEXT, hidden_size=48, max_2d_position_embeddings=128, channel_shrink_ratio=2),
]

PROMPT = Inputs({**TOKENS, "attention_mask": ("causal mask", "batch", "length")}, LENGTHS, NO_CACHE)
UNMASKED_PROMPT = Inputs(TOKENS, {"length": (6, 1, 19)}, NO_CACHE)
# A few tokens after a past, one token after a past, and a prompt with an empty past.
CONTINUATION = Inputs(
    {**TOKENS, "attention_mask": ("causal mask", "batch", "total")},
    {"length": (5, 1, 19), "past": (7, 22, 0), "total": (12, 23, 19)},
    has_past=True,
)
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}

DECODERS = [
    *each("GPT2LMHeadModel LlamaForCausalLM OPTModel BloomModel Gemma2Model", PROMPT),
    *each("GPT2LMHeadModel LlamaForCausalLM OPTModel BloomModel Gemma2Model", CONTINUATION),
    *each("GPTJModel GPTNeoXModel GPTBigCodeModel CodeGenModel FalconModel MptModel PhiModel Phi3Model", CONTINUATION),
    *each("MistralModel Qwen2Model Qwen3Model Gemma3TextModel CohereModel StableLmModel Olmo2Model", CONTINUATION),
    *each("OpenAIGPTModel", TEXT),
    *each("XGLMModel BioGptModel CTRLModel Starcoder2Model GraniteModel GlmModel PersimmonModel", PROMPT),
    *each("NemotronModel", PROMPT, num_key_value_heads=2),
    *each("SmolLM3Model DiffLlamaModel ApertusModel", PROMPT),
    *each("GPTNeoModel", PROMPT, attention_types=[[["global", "local"], 1]], window_size=4),
    *each("MixtralModel Qwen2MoeModel GptOssModel", PROMPT, experts_implementation="batched_mm"),
    *each(
        "DeepseekV3Model",
        PROMPT,
        **LATENT,
        num_key_value_heads=4,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        experts_implementation="batched_mm",
    ),
    *each("Lfm2Model", PROMPT, layer_types=["conv", "full_attention"], block_multiple_of=16),
    *each("MambaModel", UNMASKED_PROMPT, state_size=4),
    *each("Mamba2Model", UNMASKED_PROMPT, state_size=4, num_heads=8, n_groups=2, chunk_size=4),
    *each("RwkvModel", UNMASKED_PROMPT, attention_hidden_size=32),
    *each("RecurrentGemmaModel", UNMASKED_PROMPT, lru_width=32, block_types=["recurrent", "attention"]),
]

TRANSLATION = Inputs({**TOKENS, **MASK, **TARGET}, {**LENGTHS, **TARGETS}, NO_CACHE)

ENCODER_DECODERS = [
    *each("T5ForConditionalGeneration MT5Model UMT5Model BartModel MBartModel MarianModel PegasusModel", TRANSLATION),
    *each("M2M100Model BlenderbotSmallModel", TRANSLATION),
    *each("LongT5Model", TRANSLATION, local_radius=3, global_block_size=4, encoder_attention_type="transient-global"),
    *each("PegasusXModel", TRANSLATION, block_size=4, num_global_tokens=3),
    *each("LEDModel", TRANSLATION, attention_window=4, max_encoder_position_embeddings=128),
    *each("ProphetNetModel", TRANSLATION),
    *each("FSMTModel", TRANSLATION, src_vocab_size=VOCABULARY, tgt_vocab_size=VOCABULARY),
    *each("SwitchTransformersModel", TRANSLATION, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1),
]

PIXELS = {"pixel_values": ("normal", "batch", 3, "height", "width")}
SQUARE_PIXELS = {"pixel_values": ("normal", "batch", 3, 32, 32)}
PICTURE = Inputs(PIXELS, {"height": (64, 45, 96), "width": (80, 71, 50)})
EVEN_PICTURE = Inputs(PIXELS, {"height": (64, 96, 128), "width": (96, 64, 160)})
STRETCHED_PICTURE = Inputs(PIXELS, {"height": (48, 32, 24), "width": (40, 32, 56)}, {"interpolate_pos_encoding": True})
SQUARE = Inputs(SQUARE_PIXELS, {})
CAPTIONED = Inputs({**TOKENS, **SQUARE_PIXELS, **MASK}, LENGTHS)
CLIP = Inputs({"pixel_values": ("normal", "batch", 4, 3, 32, 32)}, {})
PATCHES = {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
WINDOWS = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4, "image_size": 64}
PYRAMID = {
    **STAGES,
    "num_encoder_blocks": 2,
    "sr_ratios": [4, 2],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "num_attention_heads": [1, 2],
    "mlp_ratios": [2, 2],
}


def resnet(*stages):
    """A backbone that gives the feature maps of these stages."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "layer_type": "basic"}
    return {"backbone_config": {"model_type": "resnet", **sizes, "out_indices": list(stages)}}


VISION = [
    *each("ViTModel DeiTModel IJepaModel", STRETCHED_PICTURE, **PATCHES),
    *each("Dinov2Model DINOv3ViTModel", PICTURE, **PATCHES),
    *each("BeitModel", SQUARE, **PATCHES, use_relative_position_bias=True),
    *each("SwinModel Swinv2Model", PICTURE, **WINDOWS),
    *each(
        "Swin2SRForImageSuperResolution",
        Inputs(PIXELS, {"height": (16, 8, 12), "width": (12, 16, 20)}),
        **WINDOWS | {"depths": [2], "num_heads": [2]},
    ),
    *each("ResNetForImageClassification BitModel", PICTURE, hidden_sizes=[128, 128], depths=[1, 1]),
    *each("RegNetModel", PICTURE, **STAGES, groups_width=8),
    *each("ConvNextModel ConvNextV2Model", PICTURE, **STAGES, num_stages=2),
    *each("MobileNetV1Model MobileNetV2Model", PICTURE, depth_multiplier=0.125),
    *each(
        "EfficientNetModel",
        PICTURE,
        width_coefficient=0.25,
        depth_coefficient=1.0,
        hidden_dim=320,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 2],
        expand_ratios=[1, 6],
    ),
    *each("MobileViTModel", EVEN_PICTURE, hidden_sizes=[16, 16, 16], neck_hidden_sizes=[8, 8, 8, 16, 16, 16, 32]),
    *each("MobileViTV2Model", EVEN_PICTURE, width_multiplier=0.125, n_attn_blocks=[1, 1, 1]),
    *each(
        "PoolFormerModel", PICTURE, **STAGES, num_encoder_blocks=2, patch_sizes=[7, 3], strides=[4, 2], padding=[2, 1]
    ),
    *each("SegformerForSemanticSegmentation", PICTURE, **PYRAMID, decoder_hidden_size=16),
    *each("GLPNForDepthEstimation", EVEN_PICTURE, **PYRAMID, decoder_hidden_size=16),
    *each("PvtV2Model", PICTURE, **PYRAMID),
    *each("CvtModel", PICTURE, embed_dim=[8, 16, 32], num_heads=[1, 2, 4], depth=[1, 2, 3]),
    *each(
        "LevitModel",
        Inputs({"pixel_values": ("normal", "batch", 3, 112, 112)}, {}),
        image_size=112,
        hidden_sizes=[16, 32, 48],
        num_attention_heads=[2, 2, 2],
        depths=[1, 1, 1],
        key_dim=[8, 8, 8],
    ),
    *each("FocalNetModel", PICTURE, **STAGES, embed_dim=16, focal_levels=[2, 2], focal_windows=[3, 3]),
    *each("SwiftFormerModel", PICTURE, depths=[1, 2], embed_dims=[16, 32], downsamples=[True, True]),
    *each(
        "HieraModel",
        Inputs({"pixel_values": ("normal", "batch", 3, 64, 64)}, {}),
        embed_dim=8,
        image_size=[64, 64],
        depths=[1, 1, 1, 1],
    ),
    *each(
        "VitDetModel",
        PICTURE,
        **PATCHES,
        pretrain_image_size=32,
        window_block_indices=[0],
        window_size=3,
        use_relative_position_embeddings=True,
    ),
    *each(
        "DPTForDepthEstimation",
        SQUARE,
        **PATCHES,
        backbone_out_indices=[0, 1],
        neck_hidden_sizes=[16, 16],
        reassemble_factors=[2, 1],
        fusion_hidden_size=16,
    ),
    *each(
        "DepthAnythingForDepthEstimation",
        PICTURE,
        patch_size=8,
        reassemble_hidden_size=32,
        neck_hidden_sizes=[16, 16],
        reassemble_factors=[2, 0.5],
        fusion_hidden_size=16,
        head_hidden_size=8,
        backbone_config={"model_type": "dinov2", **PATCHES, "out_indices": [1, 2], "reshape_hidden_states": False},
    ),
    *each(
        "UperNetForSemanticSegmentation", EVEN_PICTURE, **resnet(1, 2, 3, 4), use_auxiliary_head=False, pool_scales=[1]
    ),
    *each("VideoMAEModel TimesformerModel", CLIP, **PATCHES, num_frames=4),
    *each("CLIPModel SiglipModel", CAPTIONED, vision_config=PATCHES),
    *each("BlipForConditionalGeneration", CAPTIONED, vision_config=PATCHES),
]

DETECTED = Inputs(PIXELS, {"height": (96, 70, 128), "width": (128, 101, 65)})
REAL_TIME = {
    **resnet(2, 3, 4),
    "encoder_in_channels": [16, 24, 32],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
    "encoder_layers": 1,
    "num_labels": 5,
}

DETECTION = [
    *each("DetrForObjectDetection ConditionalDetrForObjectDetection", DETECTED, **resnet(4)),
    *each("TableTransformerForObjectDetection DabDetrForObjectDetection", DETECTED, **resnet(4)),
    *each("DeformableDetrForObjectDetection", DETECTED, **resnet(3, 4), num_feature_levels=3),
    *each("RTDetrForObjectDetection RTDetrV2ForObjectDetection", EVEN_PICTURE, **REAL_TIME),
    *each(
        "DFineForObjectDetection",
        EVEN_PICTURE,
        **REAL_TIME,
        depth_mult=0.34,  # at full depth, one bit of the input changes the result by more than the tolerance
        fixed_weights={"model.decoder.reg_scale": 4.0, "model.decoder.up": 0.5},  # settings, stored as parameters
    ),
    *each("YolosForObjectDetection", PICTURE, image_size=[32, 48], patch_size=8, num_detection_tokens=5),
    *each("OwlViTForObjectDetection Owlv2ForObjectDetection", CAPTIONED, vision_config=PATCHES),
    *each(
        "SamModel",
        Inputs({**SQUARE_PIXELS, "input_points": ("points", "batch", 1, "length", 2)}, {"length": (3, 1, 5)}),
        vision_config={
            **PATCHES,
            "output_channels": 32,
            "window_size": 3,
            "global_attn_indexes": [1],
            "num_pos_feats": 16,
            "mlp_dim": 48,
        },
        prompt_encoder_config=PATCHES,
        mask_decoder_config={"mlp_dim": 48, "iou_head_hidden_dim": 16},
    ),
    *each(
        "Mask2FormerForUniversalSegmentation",
        EVEN_PICTURE,
        **resnet(1, 2, 3, 4),
        hidden_dim=32,
        feature_size=32,
        mask_feature_size=32,
        encoder_feedforward_dim=48,
        dim_feedforward=48,
        encoder_layers=1,
    ),
    *each(
        "SuperPointForKeypointDetection",
        EVEN_PICTURE,
        encoder_hidden_sizes=[8, 8, 16, 16],
        decoder_hidden_size=16,
        descriptor_decoder_dim=16,
    ),
]

ARCHITECTURES = {x.name: x for x in [*SPEECH, *ENCODERS, *DECODERS, *ENCODER_DECODERS, *VISION, *DETECTION]}
