import numpy as np

from tests.formats.openvino.nets import Const, bools, floats, ints
from tests.formats.openvino.oracle import case

X, IMAGE, TABLE = floats(2, 3, 4), floats(2, 8, 4, 6), floats(6, 3)
BAGGED, REPEATING = np.array([0, 2, 3, 4, 1], np.int32), np.array([[0, 2, 2, 1]] * 2, np.int32)
_MASKS = ("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask", "ellipsis_mask")


def _strided(*bounds, **masks):
    return case("StridedSlice", X, *bounds, **dict.fromkeys(_MASKS, [0] * len(bounds[0])) | masks)


CASES = [
    case("Reshape", X, [0, -1], special_zero=True),
    case("Reshape", X, np.array([0, -1, 2], np.int32), special_zero=True),
    case("Reshape", floats(0, 4), [2, 0], special_zero=False),
    case("Squeeze", floats(1, 3, 1), [-1]),
    case("Squeeze", floats(1, 3, 1), [0, 1]),
    case("Squeeze-15", floats(1, 3, 1)),
    case("Unsqueeze", X, [0, -1]),
    case("Transpose", X, [1, 2, 0]),
    case("Broadcast", floats(3, 1), [2, 3, 4], mode="numpy"),
    case("Broadcast-3", floats(3, 1), [2, 1, 4], mode="bidirectional"),
    case("Broadcast-3", floats(3), [2, 3, 4], [1], mode="explicit"),
    *(case("Tile", X, repeats) for repeats in ([2], [2, 1, 2, 1])),
    case("Concat", X, floats(2, 1, 4), axis=-2),
    case("Split", X, -1, num_splits=2, outputs=2),
    case("VariadicSplit", IMAGE, 1, [2, -1, 1], outputs=3),
    case("Slice-8", X, [1, -1], [2**62, -(2**62)], [1, -2], [1, 2]),
    case("Slice-8", X, np.array([1]), [9], [1]),
    case("SliceScatter-15", X, floats(2, 3, 2), [-1], [0], [-2], [2]),
    _strided([0, 1, 3], [1, 3, 0], [1, 1, -1], begin_mask=[1, 0, 0], end_mask=[1, 0, 1]),
    _strided(
        [0, 0, -1], [0, 0, 0], [1, 1, 1], ellipsis_mask=[1, 0, 0], new_axis_mask=[0, 1, 0], shrink_axis_mask=[0, 0, 1]
    ),
    _strided([1], [2], [1], shrink_axis_mask=[1], begin_mask=[0], end_mask=[0]),
    *(case("Pad", X, [0, 1, 2], [1, 2, 0], pad_mode=mode) for mode in ("constant", "edge", "reflect", "symmetric")),
    case("Pad-12", X, [0, -1, 2], [1, 2, -3], 1.5, pad_mode="constant"),
    case("Pad-12", X, [0, -1, 2], [0, 1, -1], pad_mode="reflect"),
    case("Reverse", X, [0, 2], mode="index"),
    case("Reverse", X, [False, True, True], mode="mask"),
    case("ReverseSequence", X, np.array([2, 4], np.int32), batch_axis=0, seq_axis=-1),
    case("Roll-7", X, [1, -5], [1, -1]),
    case("ShuffleChannels-3", IMAGE, axis=1, group=2),
    *(
        case(name, x, block_size=2, mode=mode)
        for name in ("DepthToSpace", "SpaceToDepth")
        for mode in ("blocks_first", "depth_first")
        for x in (IMAGE, floats(1, 4, 6))
    ),
    case("SpaceToBatch-2", IMAGE, [1, 1, 2, 4], [0, 0, 1, 2], [0, 0, 1, 0]),
    case("BatchToSpace-2", floats(8, 2, 3, 2), [1, 1, 2, 2], [0, 0, 1, 0], [0, 0, 0, 1]),
    case("ShapeOf", X),
    case("ShapeOf-3", X, output_type="i32"),
    case("Range", 2, 11, 4),
    case("Range-4", np.array(1.5, np.float32), 4.0, 0.5, output_type="f32"),
    case("Range-4", 0, np.array(5), 2, output_type="f32"),
    case("OneHot", np.array([[0, 3], [-1, 9]]), 4, 2.0, -1.0, axis=1),
    case("OneHot-16", np.array([0, -1]), 4, 1, 0, axis=-1, negative_indices_mode="normalize"),
    case("Eye-9", 3, 4, -1, [2], output_type="f32"),
    case("Gather", X, ints(2, 2, low=0, high=3), 1),
    case("Gather-8", X, -1, [2]),
    *(case("Gather-8", IMAGE, ints(2, 5, 2, low=-4, high=4), axis, batch_dims=1) for axis in (1, 2)),
    case("Gather-7", X, ints(2, 5, low=0, high=4), -1, batch_dims=-1),
    case("GatherElements-6", X, ints(2, 5, 4, low=0, high=3), axis=1),
    *(case(f"GatherND-{opset}", X, ints(2, 3, 2, 1, low=0, high=4), batch_dims=2) for opset in (5, 8)),
    case("ScatterUpdate-3", X, [[3], [1]], floats(2, 3, 2, 1), 2),
    case("ScatterNDUpdate-4", X, [[1, 2], [0, 0]], floats(2, 4)),
    *(
        case("ScatterNDUpdate-15", X, [[1, 2], [1, 2]], floats(2, 4), reduction=name)
        for name in ("sum", "sub", "prod", "min", "max")
    ),
    case("ScatterElementsUpdate-3", floats(2, 5), REPEATING[:, :2].copy(), floats(2, 2), 1),
    *(
        case("ScatterElementsUpdate-12", floats(2, 5), REPEATING, floats(2, 4), -1, reduction=name, use_init_val=old)
        for name in ("sum", "prod", "max", "mean")
        for old in (True, False)
    ),
    case("NonZero-3", bools(3, 4), output_type="i32"),
    case("TopK", X, 2, axis=1, mode="max", sort="value", outputs=2),
    case("TopK-3", IMAGE, 3, axis=-1, mode="min", sort="index", index_element_type="i64", outputs=2),
    case("TopK-11", ints(4, 9, high=-6), 1, axis=1, mode="max", sort="value", stable=True, outputs=2),
    *(case("Unique-10", ints(12, high=-4), sorted=order, outputs=4) for order in (True, False)),
    *(
        case("Bucketize-3", ints(9).astype("f"), [-4.0, 0.0, 3.0], with_right_bound=right, output_type="i32")
        for right in (True, False)
    ),
    *(case("SearchSorted-15", np.sort(ints(2, 6)), ints(2, 9), right_mode=right) for right in (True, False)),
    case("SegmentMax-16", TABLE, np.array([0, 0, 2, 2, 2, 3], np.int32), fill_mode="ZERO"),
    case("SegmentMax-16", TABLE, np.array([0, 0, 2, 2, 2, 3], np.int32), 3, fill_mode="LOWEST"),
    case("EmbeddingBagPackedSum-3", TABLE, REPEATING, floats(2, 4)),
    case("EmbeddingBagPacked-15", TABLE, REPEATING, reduction="mean"),
    case("EmbeddingBagOffsetsSum-3", TABLE, BAGGED, np.array([0, 2, 2], np.int32), Const(np.int32(5)), floats(5)),
    case("EmbeddingBagOffsets-15", TABLE, BAGGED, np.array([0, 2, 2], np.int32), reduction="mean"),
    case("EmbeddingSegmentsSum-3", TABLE, BAGGED, np.array([0, 0, 2, 2, 2], np.int32), Const(np.int32(4))),
]
