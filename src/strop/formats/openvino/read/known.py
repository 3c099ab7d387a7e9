"""The opsets that the reader knows, and the attributes of each operator."""

from typing import Any

from strop.formats.common.registry import by_name

NEWEST_OPSET = 17
DECOMPRESS = "Convert-Subtract-Multiply"  # the type of the layer that `compression` puts in the place of the three

_WINDOW = "auto_pad dilations pads_begin pads_end strides"
_BROADCAST = "auto_broadcast auto_broadcast.auto_broadcast_axis auto_broadcast_axis"
_CELLS = "GRUCell GRUSequence LSTMCell LSTMSequence RNNCell RNNSequence"

_READ = by_name(
    {
        f"""Add BitwiseAnd BitwiseLeftShift BitwiseOr BitwiseRightShift BitwiseXor Divide Equal FakeQuantize FloorMod
        Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr LogicalXor Maximum Minimum Mod Multiply NotEqual Power
        Select SquaredDifference Subtract Xor {DECOMPRESS}""": _BROADCAST,
        "AdaptiveMaxPool": "index_element_type",
        "Assign ReadValue": "variable_id",
        "AvgPool": f"{_WINDOW} exclude-pad exclude_pad kernel rounding_type",
        "BatchNormInference": "epsilon",
        "Broadcast Reverse Round": "mode",
        "Bucketize": "output_type with_right_bound",
        "CTCGreedyDecoder": "ctc_merge_repeated",
        "CTCGreedyDecoderSeqLen": "classes_index_type merge_repeated sequence_length_type",
        "Clamp": "max min",
        "Col2Im Convolution GroupConvolution": _WINDOW,
        "Concat GatherElements LogSoftmax SoftMax": "axis",
        "Const": "element_type offset shape size",
        "Convert FakeConvert": "destination_type",
        "ConvolutionBackpropData GroupConvolutionBackpropData": f"{_WINDOW} output_padding",
        "CumSum": "exclusive reverse",
        "DeformableConvolution": f"{_WINDOW} bilinear_interpolation_pad deformable_group group",
        "DepthToSpace SpaceToDepth": "block_size mode",
        "DetectionOutput": """background_label_id clip clip_after_nms clip_before_nms code_type confidence_threshold
            decrease_label_id input_height input_width keep_top_k nms_threshold normalized num_classes objectness_score
            share_location top_k variance_encoded_in_target""",
        "Divide": "m_pythondiv",
        "Einsum": "equation",
        "Elu": "alpha",
        "EmbeddingBagOffsets EmbeddingBagPacked ScatterNDUpdate": "reduction",
        "ExtractImagePatches": "auto_pad rates sizes strides",
        "Eye NonZero Range ShapeOf": "output_type",
        "FakeQuantize": "levels",
        "GRN": "bias",
        _CELLS: "activations clip hidden_size",
        "GRUCell GRUSequence": "linear_before_reset",
        "GRUSequence LSTMSequence RNNSequence": "direction",
        "Gather GatherND": "batch_dims",
        "Gelu": "approximation_mode",
        "GridSample": "align_corners mode padding_mode",
        "GroupNormalization": "epsilon num_groups",
        "ISTFT": "center normalized",
        "Interpolate": """align_corners antialias axes coordinate_transformation_mode cube_coeff mode nearest_mode
            pads_begin pads_end shape_calculation_mode""",
        "IsInf": "detect_negative detect_positive",
        "LRN": "alpha beta bias size",
        "LSTMCell LSTMSequence": "input_forget weights_format",
        "MVN": "across_channels eps eps_mode normalize_variance reduction_axes",
        "MatMul": "transpose_a transpose_b",
        "MatrixNms MulticlassNms": """background_class keep_top_k nms_top_k normalized output_type score_threshold
            sort_result_across_batch sort_result_type""",
        "MatrixNms": "decay_function gaussian_sigma post_threshold",
        "MulticlassNms": "iou_threshold nms_eta",
        "MaxPool": f"{_WINDOW} axis index_element_type kernel rounding_type",
        "NonMaxSuppression": "box_encoding output_type sort_result_descending",
        "NormalizeL2": "eps eps_mode",
        "OneHot": "axis negative_indices_mode",
        "PSROIPooling": "group_size mode output_dim spatial_scale",
        "Pad": "pad_mode",
        "PriorBox PriorBoxClustered": "clip offset step step_h step_w variance",
        "PriorBox": """aspect_ratio density fixed_ratio fixed_size flip max_size min_max_aspect_ratios_order min_size
            scale_all_sizes""",
        "PriorBoxClustered": "height width",
        "Proposal": """base_size box_coordinate_scale box_size_scale clip_after_nms clip_before_nms feat_stride
            framework min_size nms_thresh normalize post_nms_topn pre_nms_topn ratio scale""",
        "ROIAlign": "aligned_mode mode pooled_h pooled_w sampling_ratio spatial_scale",
        "ROIPooling": "method pooled_h pooled_w spatial_scale",
        "RandomUniform": "global_seed op_seed output_type",
        """ReduceL1 ReduceL2 ReduceLogicalAnd ReduceLogicalOr ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum""": "keep_dims",
        "RegionYolo": "axis classes coords do_softmax end_axis mask num",
        "ReorgYolo": "stride",
        "Reshape": "special_zero",
        "ReverseSequence": "batch_axis seq_axis",
        "STFT": "transpose_frames",
        "ScaledDotProductAttention": "causal",
        "ScatterElementsUpdate": "reduction use_init_val",
        "SearchSorted": "output_type right_mode",
        "SegmentMax": "fill_mode",
        "ShuffleChannels": "axis group",
        "Split": "num_splits",
        "Squeeze": "allow_axis_skip",
        "StridedSlice": "begin_mask ellipsis_mask end_mask new_axis_mask shrink_axis_mask",
        "TopK": "axis index_element_type mode sort",
        "Unique": "count_element_type index_element_type sorted",
    }
)

# Attributes that no lowering reads, by the reason why they cannot change a result.
_WITHOUT_EFFECT = by_name(
    {
        # They repeat what the ports, the inputs or other attributes say.
        "ConvertPromoteTypes": "promote_unsafe pytorch_scalar_promotion u64_integer_promotion_target",
        "ROIPooling": "output_roi output_size",
        "ReadValue": "variable_shape variable_type",
        # They serve only a mode or an activation that is refused.
        "PSROIPooling": "spatial_bins_x spatial_bins_y",
        _CELLS: "activation_alpha activation_beta activations_alpha activations_beta",
        # They choose among results that are equally right.
        "RandomUniform": "alignment",
        "TopK": "stable",
        # The Model Optimizer left them from the original model, and OpenVINO does not read them.
        """Convolution ConvolutionBackpropData DeformableConvolution GroupConvolution
        GroupConvolutionBackpropData""": "input mode output_padding pad_value",
        "DetectionOutput": """eta height height_scale interp_mode label_map_file name_size_file num_test_image
            output_directory output_format output_name_prefix pad_mode pad_value prob resize_mode save_file visualize
            visualize_threshold width width_scale""",
        "AvgPool MaxPool": "pool-method",
        "GRUSequence LSTMSequence RNNSequence Split VariadicSplit": "axis",
        "LRN": "local-size region",
        "MaxPool": "exclude-pad",
        "NonMaxSuppression": "center_point_box",
        "PReLU": "channel_shared filler_type filler_value max mean min sparse std variance_norm",
        "PSROIPooling Proposal": "for_deformable no_trans part_size pooled_height pooled_width trans_std",
        "PriorBox PriorBoxClustered": "flip img_h img_size img_w",
        "RegionYolo": "anchors",
    }
)

# Notes for OpenVINO's plugins and tools, which any layer may have.
_NOTES = "PrimitivesPriority alt_width engine originalLayersNames"

# A legacy converter wrote each of these on any layer whose original had it, and each kind of layer read only its own.
# So one list serves all legacy layers, together with the attributes of the later operators.
_LEGACY = """
    across_spatial coeff crop_begin crop_end depth dilation-x dilation-y dim factor gamma id index k kernel-x kernel-y
    kernel_size knorm local_size n negative_slope num_axes num_filter num_split off_value on_value operation order
    out-size out_max_val output pad pad-b pad-r pad-x pad-y pad_beg pad_end power precision resample_type rounding-type
    shift shrink_factor stride-x stride-y tiles type value zoom_factor
"""
_ANY_LEGACY = " ".join([_NOTES, _LEGACY, *_READ.values(), *_WITHOUT_EFFECT.values()])


def specification(name: str) -> dict[str, Any]:
    return {"attributes": f"{_NOTES} {_READ.get(name, '')} {_WITHOUT_EFFECT.get(name, '')}", "newest": NEWEST_OPSET}


def legacy_specification(name: str) -> dict[str, Any]:
    return {"attributes": _ANY_LEGACY}
