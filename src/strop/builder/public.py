"""What users get as `strop.GraphBuilder`: the builder, showing only the methods that docs/builder.md promises."""

from strop.builder import core
from strop.builder.layers import Layout

_PROMISED = """
    add_n arg_reduce assign avg_pool batch_norm branch cast clip concat constant conv conv_transpose cumulate dense
    dequantize elu expand flatten flip full gather gather_elements gather_nd gelu global_avg_pool global_max_pool
    graph hard_sigmoid hard_swish input layer_norm leaky_relu log_softmax map matmul max_pool mean metadata mish
    move_axis name nonzero normalize output pad prelu quantization quantize random_normal random_uniform range read
    reduce relu relu6 reshape resize scale scatter_elements scatter_nd sigmoid silu softmax softplus split squeeze
    stack sum suppress tanh tensor tile top_k transpose unsqueeze variable weights where while_loop
"""


class GraphBuilder(core.GraphBuilder):
    """Builds a network from code. `layout` is that of images, where a layer is not told another."""

    def __init__(self, *, layout: Layout = "NCHW") -> None:
        super().__init__(layout=layout, keeps_composites=True, tracks_weights=True)

    def __dir__(self) -> list[str]:
        return _PROMISED.split()
