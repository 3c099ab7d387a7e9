"""The opsets that the reader knows, and the attributes of each operator.

An attribute has a range of opsets only where the lowering would ignore it outside that range.
"""

from strop.formats.common.registry import by_name

NEWEST_OPSETS = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "com.microsoft": 1,
    "com.microsoft.nchwc": 1,
}

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_CELL = "activation_alpha activation_beta activations clip direction hidden_size layout"
_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
_NODES = """nodes_falsenodeids nodes_featureids nodes_missing_value_tracks_true nodes_modes nodes_truenodeids
    post_transform"""

_STANDARD = {
    "Add And Div Equal Greater Less Mul Or Pow Sub Xor": "axis:1-6 broadcast:1-6",
    "Affine HardSigmoid ParametricSoftplus ScaledTanh": "alpha beta",
    "AffineGrid": "align_corners",
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "Attention": """is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale
        softcap""",
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    "BatchNormalization": "epsilon is_test:1-13 momentum training_mode",
    "Bernoulli": "dtype seed",
    "BitCast": "to",
    "BitShift": "direction",
    "Cast": "round_mode saturate to",
    "CastLike": "round_mode saturate",
    "Celu Elu LeakyRelu Swish ThresholdedRelu": "alpha",
    "CenterCropPad Squeeze Unsqueeze": "axes",
    "Clip": "max min",
    "Col2Im": "dilations pads strides",
    "Compress Concat Flatten Gather GatherElements Hardmax LogSoftmax OneHot Scatter Softmax": "axis",
    "ConcatFromSequence": "axis new_axis",
    "Constant": "sparse_value value value_float value_floats value_int value_ints value_string value_strings",
    "ConstantOfShape": "value",
    "Conv ConvInteger QLinearConv": f"{_WINDOW} group",
    "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
    "Crop": "border scale",
    "CumProd CumSum": "exclusive reverse",
    "DFT": "axis inverse onesided",
    "DeformConv": "dilations group kernel_shape offset_group pads strides",
    "DepthToSpace SpaceToDepth": "blocksize mode",
    "DequantizeLinear": "axis block_size output_dtype",
    "DequantizePacked": "format output_dtype shape",
    "Dropout": "seed",
    "Einsum": "equation",
    "EyeLike": "dtype k",
    "GRU": f"{_CELL} linear_before_reset",
    "GatherND": "batch_dims",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GlobalLpPool": "p",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups",
    "If": "else_branch then_branch",
    "ImageDecoder": "pixel_format",
    "ImageScaler": "bias scale",
    "InstanceNormalization": "epsilon",
    "IsInf": "detect_negative detect_positive",
    "LRN": "alpha beta bias size",
    "LSTM": f"{_CELL} input_forget",
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": "axis epsilon",
    "Loop SequenceMap": "body",
    "LpNormalization": "axis p",
    "LpPool": f"{_WINDOW} ceil_mode p",
    "MaxPool": f"{_WINDOW} ceil_mode storage_order",
    "MaxRoiPool": "pooled_shape spatial_scale",
    "MaxUnpool": "kernel_shape pads strides",
    "MeanVarianceNormalization": "across_channels axes epsilon normalize_variance",
    "MelWeightMatrix": "output_datatype",
    "Mod": "fmod",
    "Multinomial": "dtype sample_size seed",
    "NonMaxSuppression": "center_point_box",
    "Pad": "mode paddings pads value",
    "QuantizeLinear": "axis block_size output_dtype precision saturate",
    "RNN": _CELL,
    "RandomNormal RandomNormalLike": "dtype mean scale seed",
    "RandomUniform RandomUniformLike": "dtype high low seed",
    "RandomNormal RandomUniform": "shape",
    _REDUCTIONS: "axes keepdims noop_with_empty_axes",
    "RegexFullMatch": "pattern",
    "Reshape": "allowzero shape",
    "Resize": """antialias:11- axes coordinate_transformation_mode:11- cubic_coeff_a:11- exclude_outside:11-
        extrapolation_value:11- keep_aspect_ratio_policy mode nearest_mode:11-""",
    "ReverseSequence": "batch_axis time_axis",
    "RoiAlign": "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "STFT": "onesided",
    "Scale": "scale",
    "Scan": """body directions:1-8 num_scan_inputs scan_input_axes:9- scan_input_directions:9- scan_output_axes:9-
        scan_output_directions:9-""",
    "ScatterElements": "axis reduction",
    "ScatterND": "reduction",
    "Selu": "alpha gamma",
    "Shape": "end start",
    "Shrink": "bias lambd",
    "Slice": "axes ends starts",
    "Split": "axis num_outputs split",
    "SplitToSequence": "axis keepdims",
    "StringNormalizer": "case_change_action is_case_sensitive locale stopwords",
    "StringSplit": "delimiter maxsplit",
    "TensorScatter": "axis mode",
    "TfIdfVectorizer": """max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s
        pool_strings weights""",
    "TopK": "axis k largest",
    "Transpose": "perm",
    "Trilu": "upper",
    "Unique": "axis sorted",
    "Upsample": "height_scale:1-10 mode scales:1-10 width_scale:1-10",
}

_CLASSICAL = {
    "Binarizer": "threshold",
    "CastMap": "cast_to map_form max_map",
    "CategoryMapper": "cats_int64s cats_strings default_int64 default_string",
    "DictVectorizer": "int64_vocabulary string_vocabulary",
    "FeatureVectorizer": "inputdimensions",
    "Imputer": "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64",
    "LabelEncoder": """classes_strings:1-1 default_float default_int64 default_string default_tensor keys_floats:2-
        keys_int64s:2- keys_strings:2- keys_tensor:2- values_floats:2- values_int64s:2- values_strings:2-
        values_tensor:2-""",
    "LinearClassifier": "classlabels_ints classlabels_strings coefficients intercepts post_transform",
    "LinearRegressor": "coefficients intercepts post_transform targets",
    "Normalizer": "norm",
    "OneHotEncoder": "cats_int64s cats_strings zeros",
    "SVMClassifier SVMRegressor": "coefficients kernel_params kernel_type post_transform rho support_vectors",
    "SVMClassifier": "classlabels_ints classlabels_strings prob_a prob_b vectors_per_class",
    "SVMRegressor": "n_supports one_class",
    "Scaler": "offset scale",
    "TreeEnsemble": f"""{_NODES} aggregate_function leaf_targetids leaf_weights membership_values n_targets
        nodes_falseleafs nodes_splits nodes_trueleafs tree_roots""",
    "TreeEnsembleClassifier TreeEnsembleRegressor": f"""{_NODES} base_values base_values_as_tensor nodes_nodeids
        nodes_treeids nodes_values nodes_values_as_tensor""",
    "TreeEnsembleClassifier": "class_ids class_nodeids class_treeids class_weights class_weights_as_tensor",
    "TreeEnsembleRegressor": """aggregate_function n_targets target_ids target_nodeids target_treeids target_weights
        target_weights_as_tensor""",
    "TreeEnsembleClassifier ZipMap": "classlabels_int64s classlabels_strings",
}

_MICROSOFT = {
    "Attention MultiHeadAttention QAttention": "mask_filter_value num_heads scale unidirectional",
    "Attention QAttention": "do_rotary past_present_share_buffer",
    "Attention": "qkv_hidden_sizes rotary_embedding_dim",
    "BeamSearch GreedySearch WhisperBeamSearch": """decoder decoder_start_token_id encoder eos_token_id init_decoder
        model_type no_repeat_ngram_size pad_token_id vocab_size""",
    "BeamSearch WhisperBeamSearch": "early_stopping",
    "CDist": "metric",
    "CausalConvWithState": """activation channels_last dilation input_channel_offset input_channels ndim
        state_channels_last state_length state_update_capacity state_window""",
    "ConvTransposeWithDynamicPads": "auto_pad dilations group kernel_shape output_padding strides",
    "CropAndResize": "extrapolation_value mode",
    "DequantizeLinear QuantizeLinear": "axis block_size output_dtype",
    "DynamicQuantizeLSTM": f"{_CELL} input_forget",
    "EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization": "epsilon",
    "FusedConv": f"{_WINDOW} activation activation_params group",
    "FusedGemm": "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    "FusedMatMul": "alpha transA transB transBatchA transBatchB",
    "GatedRMSNorm": "activation epsilon",
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "GridSample": "align_corners mode padding_mode",
    "GroupQueryAttention": """causal do_rotary k_quant_type kv_num_heads local_window_size num_heads rotary_interleaved
        scale sliding_window_cache smooth_softmax softcap v_quant_type""",
    "LinearAttention": "kv_num_heads q_num_heads scale state_window update_rule",
    "MRotaryEmbedding": """interleaved is_packed_batching mrope_layout mrope_section num_heads rotary_embedding_dim
        scale""",
    "MatMulBnb4": "K N block_size quant_type transB",
    "MatMulNBits": "K N bits block_size weight_prepacked accuracy_level",
    "MoE QMoE": """activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion
        swiglu_limit swiglu_limit_after_activation use_sparse_mixer""",
    "MurmurHash3": "positive seed",
    "NhwcMaxPool": f"{_WINDOW} ceil_mode",
    "Pad": "mode",
    "QEmbedLayerNormalization": "epsilon",
    "QGemm": "alpha transA transB",
    "QLinearAveragePool": f"{_WINDOW} ceil_mode channels_last count_include_pad",
    "QLinearConcat": "axis",
    "QLinearConv": f"{_WINDOW} channels_last group",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu QuickGelu": "alpha",
    "QLinearReduceMean": "axes keepdims",
    "QLinearSoftmax": "axis opset",
    "QMoE": "expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits quant_type weights_prepacked",
    "RotaryEmbedding": "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
    "ScaledSiLU": "alpha",
    "SimplifiedLayerNormalization": "axis epsilon",
    "Tokenizer": "mark mincharnum pad_value separators tokenexp",
    "TransposeMatMul": "alpha transA transB",
    "Trilu": "upper",
    "UnfoldTensor": "dim size step",
}

_TRAINING = {
    "Adagrad": "decay_factor epsilon norm_coefficient",
    "Adam": "alpha beta epsilon norm_coefficient norm_coefficient_post",
    "Momentum": "alpha beta mode norm_coefficient",
}

# `blocked.prepare` adds `block_size`.
_NCHWC = {
    "AveragePool": f"{_WINDOW} block_size ceil_mode count_include_pad",
    "Conv": f"{_WINDOW} activation activation_params block_size group",
    "GlobalAveragePool GlobalMaxPool": "block_size",
    "MaxPool": f"{_WINDOW} block_size ceil_mode storage_order",
    "ReorderInput": "block_size channels_last",
    "ReorderOutput": "block_size channels channels_last",
    "Upsample": "block_size coordinate_transformation_mode mode scales",
}

# Attributes that no lowering reads, by the reason why they cannot change a result.
_WITHOUT_EFFECT = {
    # Hints about memory and speed.
    """Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log
    Max Mean Min Mul Neg PRelu Reciprocal Relu Reshape Selu Sigmoid Sqrt Sub Sum Tanh""": "consumed_inputs",
    """ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier
    ai.onnx.ml.TreeEnsembleRegressor""": "nodes_hitrates nodes_hitrates_as_tensor",
    # They permit less than strop gives: a lower precision, any order, or no output at all.
    """GroupNormalization LayerNormalization RMSNormalization Range SimplifiedLayerNormalization
    com.microsoft.SimplifiedLayerNormalization""": "stash_type",
    "Attention": "softmax_precision",
    "TopK": "sorted",
    "com.microsoft.LinearAttention": "chunk_size",
    "GRU LSTM RNN": "output_sequence",
    # They repeat what the types and shapes of the inputs say.
    "BatchNormalization": "spatial",
    "Gemm": "broadcast",
    "Optional": "type",
    "SequenceEmpty": "dtype",
    "com.microsoft.EmbedLayerNormalization": "mask_index_type",
    "com.microsoft.QMoE": "block_size fc3_expert_weight_bits accuracy_level",  # the last permits a lower precision
    # They describe training.
    "Dropout": "is_test ratio:1-11",
    "ai.onnx.ml.LinearClassifier": "multi_class",
    "com.microsoft.MatMulBnb4": "training_mode",
    # They count only beside an input or an output that is refused.
    "com.microsoft.GroupQueryAttention": "k_norm_epsilon kv_cache_bit_width q_norm_epsilon qk_norm_epsilon qk_output",
    "com.microsoft.WhisperBeamSearch": """beginning_timestamp_token_id decoder_output_cross_qk no_speech_token_id
        no_timestamps_token_id start_of_lm_token_id transcribe_token_id translate_token_id""",
}

_DOMAINS = {
    "": _STANDARD,
    "ai.onnx.ml.": _CLASSICAL,
    "ai.onnx.preview.training.": _TRAINING,
    "com.microsoft.": _MICROSOFT,
    "com.microsoft.nchwc.": _NCHWC,
}
_READ = {domain + name: known for domain, rows in _DOMAINS.items() for name, known in by_name(rows).items()}
_IGNORED = by_name(_WITHOUT_EFFECT)


def specification(name: str) -> dict[str, str]:
    return {"attributes": f"{_READ.get(name, '')} {_IGNORED.get(name, '')}"}
