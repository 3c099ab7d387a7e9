"""The options, inputs and versions of each operator that the reader knows."""

import math
from typing import Any

from strop.formats.common.registry import by_name

_ACTIVATION = "fusedActivationFunction"
_STRIDES = f"{_ACTIVATION} padding strideH strideW"
_DILATIONS = "dilationHFactor dilationWFactor"
_RECURRENT = f"{_ACTIVATION} asymmetricQuantizeInputs"

_READ = by_name(
    {
        "ADD CONCATENATION DIV L2_NORMALIZATION MUL SUB": _ACTIVATION,
        "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": f"{_STRIDES} filterHeight filterWidth",
        "BATCH_MATMUL": "adjointLhs adjointRhs asymmetricQuantizeInputs",
        "BIDIRECTIONAL_SEQUENCE_LSTM": f"{_RECURRENT} cellClip mergeOutputs projClip timeMajor",
        "BIDIRECTIONAL_SEQUENCE_RNN": f"{_RECURRENT} mergeOutputs timeMajor",
        "BUCKETIZE": "boundaries",
        "CALL_ONCE": "initSubgraphIndex",
        "CONCATENATION ONE_HOT PACK UNPACK": "axis",
        "CONV_2D": f"{_STRIDES} {_DILATIONS}",
        "CONV_3D CONV_3D_TRANSPOSE": f"{_STRIDES} {_DILATIONS} dilationDFactor strideD",
        "CUMSUM": "exclusive reverse",
        "DEPTHWISE_CONV_2D": f"{_STRIDES} {_DILATIONS} depthMultiplier",
        "DEPTH_TO_SPACE SPACE_TO_DEPTH": "blockSize",
        "EMBEDDING_LOOKUP_SPARSE": "combiner",
        "FAKE_QUANT": "max min narrowRange numBits",
        "FULLY_CONNECTED": f"{_ACTIVATION} asymmetricQuantizeInputs keepNumDims weightsFormat",
        "GATHER": "axis batchDims",
        "GELU": "approximate",
        "HASHTABLE": "tableId",
        "IF": "elseSubgraphIndex thenSubgraphIndex",
        "INSTANCE_NORM": f"{_ACTIVATION} epsilon",
        "LEAKY_RELU": "alpha",
        "LOCAL_RESPONSE_NORMALIZATION": "alpha beta bias radius",
        "LSTM": f"{_RECURRENT} cellClip kernelType projClip",
        "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM": "keepDims",
        "MIRROR_PAD ROPE": "mode",
        "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": "seed seed2",
        "REDUCE_WINDOW": "reduceFunction",
        "RESHAPE": "newShape",
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": "alignCorners halfPixelCenters",
        "REVERSE_SEQUENCE": "batchDim seqDim",
        "RMS_NORM": "epsilon",
        "RNN": _RECURRENT,
        "SOFTMAX": "beta",
        "SQUEEZE": "squeezeDims",
        "STABLEHLO_CASE": "branchSubgraphIndices",
        "STABLEHLO_COMPOSITE": "decompositionSubgraphIndex",
        "STABLEHLO_GATHER": "collapsedSliceDims indexVectorDim offsetDims sliceSizes startIndexMap",
        "STABLEHLO_PAD": "edgePaddingHigh edgePaddingLow interiorPadding",
        "STABLEHLO_REDUCE_WINDOW": """baseDilations bodySubgraphIndex padding windowDilations windowDimensions
            windowStrides""",
        "STABLEHLO_SCATTER": """indexVectorDim insertedWindowDims scatterDimsToOperandDims
            updateComputationSubgraphIndex updateWindowDims""",
        "STRIDED_SLICE": "beginMask ellipsisMask endMask newAxisMask offset shrinkAxisMask",
        "SVDF": f"{_RECURRENT} rank",
        "TRANSPOSE_CONV": _STRIDES,
        "UNIDIRECTIONAL_SEQUENCE_LSTM": f"{_RECURRENT} cellClip diagonalRecurrentTensors projClip timeMajor",
        "UNIDIRECTIONAL_SEQUENCE_RNN": f"{_RECURRENT} timeMajor",
        "VAR_HANDLE": "container sharedName",
        "WHILE": "bodySubgraphIndex condSubgraphIndex",
        "AudioSpectrogram": "magnitude_squared stride window_size",
        "Mfcc": "dct_coefficient_count filterbank_channel_count lower_frequency_limit upper_frequency_limit",
        "TFLite_Detection_PostProcess": """detections_per_class h_scale max_classes_per_detection max_detections
            nms_iou_threshold nms_score_threshold num_classes use_regular_nms w_scale x_scale y_scale""",
    }
)

# Options that no lowering reads, by the reason why they cannot change a result.
_WITHOUT_EFFECT = by_name(
    {
        # They repeat what the tensors say.
        "ARG_MAX ARG_MIN": "outputType",
        "CAST": "inDataType outDataType",
        "CONV_2D FULLY_CONNECTED TRANSPOSE_CONV": "quantizedBiasType",
        "HASHTABLE": "keyDtype valueDtype",
        "PACK": "valuesCount",
        "SHAPE": "outType",
        "SPLIT SPLIT_V": "numSplits",
        "UNIQUE": "idxOutType",
        "UNPACK": "num",
        # They choose among kernels that give the same result.
        "ADD SUB": "potScaleInt16",
        "SPARSE_TO_DENSE": "validateIndices",
        "STABLEHLO_COMPOSITE": "compositeAttributes compositeAttributesFormat name version",
        "STABLEHLO_GATHER STABLEHLO_SCATTER": "indicesAreSorted",
        "STABLEHLO_SCATTER": "uniqueIndices",
        # Circle's runtime does not read them.
        "GRU": f"{_ACTIVATION} returnSequences timeMajor",
    }
)

# Any other operator takes one input.
_MOST_INPUTS = {
    0: "CALL_ONCE HASHTABLE VAR_HANDLE",
    2: """ADD ARG_MAX ARG_MIN ASSIGN_VARIABLE ATAN2 BATCH_MATMUL BITWISE_XOR BROADCAST_ARGS BROADCAST_TO CUMSUM DIV
        EMBEDDING_LOOKUP EQUAL EXPAND_DIMS FILL FLOOR_DIV FLOOR_MOD GATHER GATHER_ND GREATER GREATER_EQUAL LESS
        LESS_EQUAL LOGICAL_AND LOGICAL_OR MATRIX_SET_DIAG MAXIMUM MEAN MINIMUM MIRROR_PAD MUL MULTINOMIAL NOT_EQUAL POW
        PRELU REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
        REVERSE_SEQUENCE REVERSE_V2 RFFT2D RIGHT_SHIFT SEGMENT_SUM SPLIT SQUARED_DIFFERENCE SUB SUM TILE TOPK_V2
        TRANSPOSE MaxUnpooling2D Mfcc STABLEHLO_ADD STABLEHLO_AND STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM
        STABLEHLO_MULTIPLY STABLEHLO_PAD STABLEHLO_REDUCE_WINDOW STABLEHLO_SHIFT_LEFT""",
    3: """BATCH_TO_SPACE_ND CONV_2D CONV_3D DEPTHWISE_CONV_2D DILATE DYNAMIC_UPDATE_SLICE FULLY_CONNECTED HASHTABLE_FIND
        HASHTABLE_IMPORT HASHTABLE_LOOKUP INSTANCE_NORM PAD PADV2 RANGE RMS_NORM ROPE SCATTER_ND SELECT SELECT_V2 SLICE
        SPACE_TO_BATCH_ND SPLIT_V UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM
        STABLEHLO_SCATTER Convolution2DTransposeBias TFLite_Detection_PostProcess""",
    4: "CONV_3D_TRANSPOSE ONE_HOT SPARSE_TO_DENSE STRIDED_SLICE TRANSPOSE_CONV",
    5: "EMBEDDING_LOOKUP_SPARSE NON_MAX_SUPPRESSION_V4 REDUCE_WINDOW RNN SVDF UNIDIRECTIONAL_SEQUENCE_RNN",
    6: "GRU NON_MAX_SUPPRESSION_V5",
    12: "BIDIRECTIONAL_SEQUENCE_RNN",
    24: "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM",
    48: "BIDIRECTIONAL_SEQUENCE_LSTM",
    math.inf: "ADD_N CONCATENATION IF PACK STABLEHLO_CASE STABLEHLO_COMPOSITE WHILE",
}

# The newest that LiteRT 2.4 runs. Any other operator has only version 1.
_NEWEST_VERSIONS = {
    2: """COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG LOG_SOFTMAX RANGE
        REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE SUM WHERE""",
    3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN FLOOR_DIV GELU GREATER
        GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT
        SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN""",
    4: """BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT
        SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM""",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}

_INPUTS = {name: count for count, names in _MOST_INPUTS.items() for name in names.split()}
_VERSIONS = {name: version for version, names in _NEWEST_VERSIONS.items() for name in names.split()}


def specification(name: str) -> dict[str, Any]:
    return {
        "attributes": f"{_READ.get(name, '')} {_WITHOUT_EFFECT.get(name, '')}",
        "most_inputs": _INPUTS.get(name, 1),
        "newest": _VERSIONS.get(name, 1),
    }
