"""What each attribute may hold. A name means the same in nearly every operator, so the table is by name."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir.dims import MAX_SIZE
from strop.ir.records import record
from strop.ir.types import OBJECT


@record
class Form:
    description: str
    suits: Callable[[Any], bool]

    def __or__(self, other: Form) -> Form:
        return Form(f"{self.description} or {other.description}", lambda x: self.suits(x) or other.suits(x))

    def listed(self) -> Form:
        return Form(f"a list, each item {self.description}", lambda x: type(x) is list and all(map(self.suits, x)))


def _between(low: int, high: int = MAX_SIZE) -> Form:
    return Form(f"an integer from {low} to {high}", lambda x: type(x) is int and low <= x <= high)


_INTEGER = Form("an integer", lambda x: type(x) is int)
_NUMBER = Form("a number", lambda x: type(x) in (int, float))
_STRING = Form("a string", lambda x: type(x) is str)
_TENSOR = Form("a tensor", lambda x: isinstance(x, np.ndarray))
_VECTOR = Form("a vector of numbers", lambda x: _TENSOR.suits(x) and x.ndim == 1 and x.dtype.kind in "iuf")
_ELEMENT = Form("a tensor of one element", lambda x: _TENSOR.suits(x) and x.size == 1)
_COUNT, _SIZE = _between(1), _between(0)

# Any other attribute is an integer.
_NAMES = {
    _COUNT: """K N bits blocksize channels dilation group hidden_size kv_num_heads max_gram_length max_map
        min_gram_length mincharnum n_targets num_groups num_heads num_outputs num_scan_inputs offset_group output_height
        output_width q_num_heads size step targets""",
    _SIZE: "batch_dims block_size max_skip_count n_supports rotary_embedding_dim sample_size sampling_ratio",
    _between(0, 1): "causal center_point_box layout storage_order",
    _between(-1, 1 << 62): "left_window_size local_window_size right_window_size",
    _between(-MAX_SIZE): "k",
    _NUMBER: """alpha beta bias clip cubic_coeff_a decay_factor default_float epsilon extrapolation_value gamma
        height_scale high lambd low mask_filter_value max mean min momentum norm_coefficient norm_coefficient_post
        replaced_value_float scale seed softcap spatial_scale swiglu_limit threshold value_float width_scale""",
    Form("a positive number", lambda x: _NUMBER.suits(x) and 0 < x < math.inf): "p",
    _STRING: """activation activation_type approximate auto_pad case_change_action cast_to
        coordinate_transformation_mode default_string delimiter direction equation format k_quant_type
        keep_aspect_ratio_policy kernel_type map_form metric mode nearest_mode norm pad_value padding_mode pattern
        pixel_format reduction round_mode tokenexp update_rule v_quant_type value_string""",
    _INTEGER | _STRING: "aggregate_function post_transform to",
    _COUNT.listed(): "dilations kernel_shape pooled_shape qkv_hidden_sizes strides",
    _SIZE.listed(): """border class_ids inputdimensions leaf_targetids mrope_section ngram_counts ngram_indexes
        nodes_featureids output_padding output_shape split target_ids tree_roots vectors_per_class""",
    _between(0, 1).listed(): "directions scan_input_directions scan_output_directions",
    _INTEGER.listed(): """axes cats_int64s class_nodeids class_treeids classlabels_int64s classlabels_ints ends
        imputed_value_int64s int64_vocabulary keys_int64s nodes_falseleafs nodes_falsenodeids
        nodes_missing_value_tracks_true nodes_nodeids nodes_treeids nodes_trueleafs nodes_truenodeids paddings pads perm
        pool_int64s scan_input_axes scan_output_axes shape starts target_nodeids target_treeids value_ints
        values_int64s""",
    _NUMBER.listed(): """activation_alpha activation_beta activation_params base_values class_weights coefficients
        imputed_value_floats intercepts kernel_params keys_floats nodes_values offset prob_a prob_b rho scales
        support_vectors target_weights value_floats values_floats weights""",
    _STRING.listed(): """activations cats_strings classes_strings classlabels_strings keys_strings nodes_modes
        pool_strings separators stopwords string_vocabulary value_strings values_strings""",
    _TENSOR: "sparse_value value",
    _ELEMENT: "default_tensor",
    _VECTOR: """base_values_as_tensor class_weights_as_tensor leaf_weights membership_values nodes_splits
        nodes_values_as_tensor target_weights_as_tensor""",
    Form("a vector", lambda x: _VECTOR.suits(x) or (_TENSOR.suits(x) and x.ndim == 1 and x.dtype == OBJECT)): """
        keys_tensor values_tensor""",
    Form("a graph", callable): "body decoder else_branch encoder init_decoder then_branch",
}
_FORMS = {name: form for form, names in _NAMES.items() for name in names.split()}
_EXCEPTIONS = {
    ("ConstantOfShape", "value"): _ELEMENT,
    ("Conv", "block_size"): _COUNT,
    ("Crop", "scale"): _SIZE.listed(),
    ("GatherBlockQuantized", "block_size"): _COUNT,
    ("ImageScaler", "bias"): _NUMBER.listed(),
    ("MatMulBnb4", "block_size"): _COUNT,
    ("MatMulNBits", "block_size"): _COUNT,
    ("MRotaryEmbedding", "num_heads"): _SIZE,
    ("Pad", "value"): _NUMBER,
    ("QMoE", "quant_type"): _STRING,
    ("ReorderInput", "block_size"): _COUNT,
    ("RotaryEmbedding", "num_heads"): _SIZE,
    ("Scaler", "scale"): _NUMBER.listed(),
    ("TreeEnsemble", "nodes_modes"): _VECTOR,
    **{(op, "k"): _COUNT for op in ("MoE", "QMoE")},
    **{(op, f"activation_{name}"): _NUMBER for op in ("MoE", "QMoE") for name in ("alpha", "beta")},
}


def checked(op: str, name: str, value: Any) -> Any:
    form = _EXCEPTIONS.get((op, name)) or _FORMS.get(name, _INTEGER)
    if not form.suits(value):
        shown = "a graph" if callable(value) else reprlib.repr(value)
        raise ModelError(f"the attribute {name!r} must be {form.description}, got {shown}")
    return value
