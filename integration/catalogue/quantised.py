"""Faults in a quantised text model. Each one edits an ONNX int4 export or a Q4_0 GGUF file."""

import numpy as np
import onnx

from tests.support.quantised import zero_a_sector

from .entries import faults_of

in_int4, in_gguf = faults_of("int4"), faults_of("gguf")


# ONNX int4


def int4_rope_tables_computed_again(export):
    export.scale_rope_base(1)


@in_int4(int4_rope_tables_computed_again)
def int4_with_half_the_rope_base(export):
    export.scale_rope_base(0.5)


@in_int4(int4_rope_tables_computed_again)
def int4_with_the_wrong_norm_epsilon(export):
    for attribute in (it for node in export.model.graph.node for it in node.attribute):
        if attribute.name == "epsilon":
            attribute.f = 1e-2
    onnx.save(export.model, export.path / "model.onnx")


@in_int4(int4_rope_tables_computed_again)
def int4_with_a_zeroed_sector(export):
    zero_a_sector(export)


@in_int4(int4_rope_tables_computed_again)
def int4_with_one_row_packed_high_bits_first(export):
    row = export.matrix(0, "up")[5]
    row[:] = row << 4 | row >> 4


# GGUF


def gguf_with_scales_rounded_differently(file):
    """Change the last bit of each float16 scale of a matrix, as another quantiser's build may."""
    file.matrix(0, "up")[:, ::18] ^= 1


@in_gguf(gguf_with_scales_rounded_differently)
def gguf_with_half_the_rope_base(file):
    file.scale_rope_base(0.5)


@in_gguf(gguf_with_scales_rounded_differently)
def gguf_with_a_zeroed_sector(file):
    zero_a_sector(file)


@in_gguf(gguf_with_scales_rounded_differently)
def gguf_with_keys_that_were_not_interleaved(file):
    keys = file.array("blk.1.attn_k.weight")
    keys[:] = np.array(keys).reshape(2, 8, 2, -1).swapaxes(1, 2).reshape(keys.shape)


@in_gguf(gguf_with_scales_rounded_differently)
def gguf_with_one_norm_from_another_version(file):
    file.array("blk.1.ffn_norm.weight")[:] *= 1.03
