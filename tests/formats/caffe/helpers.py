"""Writes small Caffe networks."""

import numpy as np

import strop


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    if isinstance(content, int):
        return varint(number << 3) + varint(content)
    return varint(number << 3 | 2) + varint(len(content)) + content


def blob(array, old=False):
    array = np.asarray(array, np.float32)
    if old:
        shape = b"".join(field(i, n) for i, n in enumerate((1,) * (4 - array.ndim) + array.shape, 1))
    else:
        shape = field(7, field(1, b"".join(map(varint, array.shape))))
    return shape + field(5, array.tobytes())


def caffemodel(weights, old=False):
    """`weights` are arrays, or encoded blobs, by layer."""
    layer, name, blobs = (2, 4, 6) if old else (100, 1, 7)
    return field(1, b"net") + b"".join(
        field(
            layer,
            field(name, key.encode()) + b"".join(field(blobs, x if isinstance(x, bytes) else blob(x, old)) for x in xs),
        )
        for key, xs in weights.items()
    )


def declared(shapes):
    dims = (" ".join(f"dim: {n}" for n in shape) for shape in shapes)
    return "".join(f'input: "x{i}"\ninput_shape {{ {text} }}\n' for i, text in enumerate(dims))


def layer(kind, options="", bottoms=("x0",), tops=("y",), name="it"):
    ends = " ".join([*(f'bottom: "{x}"' for x in bottoms), *(f'top: "{x}"' for x in tops)])
    return f'layer {{ name: "{name}" type: "{kind}" {ends}\n  {options} }}\n'


def saved(folder, text, weights=None, stem="net"):
    (folder / f"{stem}.prototxt").write_text(text, encoding="utf-8")
    if weights:
        (folder / f"{stem}.caffemodel").write_bytes(caffemodel(weights))
    return folder / f"{stem}.prototxt"


def one_layer(folder, kind, options, inputs, blobs=(), tops=1):
    bottoms, names = [f"x{i}" for i in range(len(inputs))], [f"y{i}" for i in range(tops)]
    text = declared(x.shape for x in inputs) + layer(kind, options, bottoms, names)
    return saved(folder, text, {"it": blobs} if len(blobs) else None)


def run(path, inputs, backend="reference", **options):
    session = strop.Session(path, backend=backend, cache=False, **options)
    return list(session.run({spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}).values())


def normal(*shapes):
    rng = np.random.default_rng(len(shapes) + sum(map(sum, shapes)))
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]
