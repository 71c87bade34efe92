"""Faults of an exporter. Each one edits a real ONNX export of the tiny model."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.models import CONFIG, edit_json

from .entries import faults_of

fault = faults_of("export")
HEAD_DIM = 16
QKV, MLP = (
    "model.layers.{}.attn.qkv_proj.MatMul.weight",
    "model.layers.{}.mlp.{}_proj.MatMul.weight",
)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.MatMul.weight"


class Export:
    def __init__(self, folder):
        self.folder, self.model = folder, onnx.load(folder / "model.onnx")
        self.weights = {
            it.name: numpy_helper.to_array(it).copy() for it in self.model.graph.initializer
        }

    def set_attribute(self, op, name, value):
        nodes = [node for node in self.model.graph.node if op in node.op_type]
        found = [it for node in nodes for it in node.attribute if it.name == name]
        assert found
        for attribute in found:
            attribute.CopyFrom(helper.make_attribute(name, value))

    def set_rope(self, positions=lambda it: it, base=CONFIG["rope_theta"], dtype=np.float32):
        frequencies = base ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = np.outer(positions(np.arange(4096)), frequencies).astype(dtype).astype(float)
        self.weights |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}

    def swap(self, one, other):
        self.weights[one], self.weights[other] = self.weights[other], self.weights[one]

    def edit_tokenizer(self, change):
        edit_json(self.folder / "tokenizer.json", change)

    def edit_template(self, old, new):
        path = self.folder / "chat_template.jinja"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def save(self):
        for tensor in self.model.graph.initializer:
            tensor.CopyFrom(
                numpy_helper.from_array(np.float32(self.weights[tensor.name]), tensor.name)
            )
        onnx.save(self.model, self.folder / "model.onnx")


# Positions


def rope_tables_computed_again(export):
    export.set_rope()


@fault(rope_tables_computed_again)
def half_the_rope_base(export):
    export.set_rope(base=CONFIG["rope_theta"] / 2)


@fault(rope_tables_computed_again)
def rope_scaling_that_the_model_does_not_have(export):
    export.set_rope(lambda positions: positions / 2)


@fault(rope_tables_computed_again)
def rope_angles_in_float16(export):
    export.set_rope(dtype=np.float16)


@fault(rope_tables_computed_again)
def position_ids_that_stop_at_3000(export):
    export.set_rope(lambda positions: np.minimum(positions, 3000))


@fault(rope_tables_computed_again)
def interleaved_rope_on_half_split_weights(export):
    export.set_attribute("GroupQueryAttention", "rotary_interleaved", 1)


# Attention


def equivalent_attention(export):
    """Use a window as long as the context, and move the scale into the query weights."""
    export.set_attribute("GroupQueryAttention", "local_window_size", 4096)
    export.set_attribute("GroupQueryAttention", "scale", 1.0)
    for layer in (0, 1):
        export.weights[QKV.format(layer)][:, :64] /= HEAD_DIM**0.5


@fault(equivalent_attention)
def a_sliding_window_that_the_model_does_not_have(export):
    export.set_attribute("GroupQueryAttention", "local_window_size", 2048)


@fault(equivalent_attention)
def attention_scaled_by_the_hidden_size(export):
    export.set_attribute("GroupQueryAttention", "scale", CONFIG["hidden_size"] ** -0.5)


@fault(equivalent_attention)
def a_softcap_that_the_model_does_not_have(export):
    export.set_attribute("GroupQueryAttention", "softcap", 30.0)


@fault(equivalent_attention)
def keys_and_values_packed_in_the_wrong_order(export):
    packed = export.weights[QKV.format(1)]
    packed[:, 64:] = np.roll(packed[:, 64:], 32, axis=1)


# Weights


def equivalent_weights(export):
    """Reorder an MLP's hidden units, and fold a scale from a norm into the next matrix."""
    order, weights = np.random.default_rng(0).permutation(128), export.weights
    for name, axis in (("gate", 1), ("up", 1), ("down", 0)):
        weights[MLP.format(0, name)] = weights[MLP.format(0, name)].take(order, axis)
    weights["model.layers.1.input_layernorm.weight"] *= 2
    weights[QKV.format(1)] /= 2


@fault(equivalent_weights)
def swapped_layers(export):
    for name in [name for name in export.weights if "layers.0." in name]:
        export.swap(name, name.replace("layers.0.", "layers.1."))


@fault(equivalent_weights)
def swapped_gate_and_up_projections(export):
    export.swap(MLP.format(1, "gate"), MLP.format(1, "up"))


@fault(equivalent_weights)
def a_transposed_square_matrix(export):
    name = "model.layers.1.attn.o_proj.MatMul.weight"
    export.weights[name] = export.weights[name].T


@fault(equivalent_weights)
def a_head_tied_to_the_embedding_by_mistake(export):
    export.weights[HEAD] = export.weights[EMBEDDING].T


@fault(equivalent_weights)
def a_zeroed_block_in_the_weight_file(export):
    export.weights[MLP.format(1, "down")][:2] = 0


@fault(equivalent_weights)
def int8_weights_sold_as_float32(export):
    for name in [name for name in export.weights if "MatMul" in name]:
        step = np.abs(export.weights[name]).max() / 127
        export.weights[name] = np.round(export.weights[name] / step) * step


@fault(equivalent_weights)
def the_wrong_norm_epsilon(export):
    export.set_attribute("LayerNormalization", "epsilon", 1e-3)


@fault(equivalent_weights)
def logits_at_the_wrong_scale(export):
    """This changes sampling, but never the greedy token."""
    export.weights[HEAD] /= 2


# Text


def the_same_tokenizer_in_other_bytes(export):
    export.edit_tokenizer(
        lambda it: it["model"].update(vocab=dict(reversed(it["model"]["vocab"].items())))
    )
    export.edit_template("{% endfor %}", "{# The end of a message. #}{% endfor %}")


@fault(the_same_tokenizer_in_other_bytes)
def a_bos_token_that_the_model_does_not_use(export):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    processor = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<end>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<end>": {"id": "<end>", "ids": [256], "tokens": ["<end>"]}},
    }
    export.edit_tokenizer(lambda it: it.update(post_processor=processor))


@fault(the_same_tokenizer_in_other_bytes)
def a_tokenizer_that_lowercases(export):
    export.edit_tokenizer(lambda it: it.update(normalizer={"type": "Lowercase"}))


@fault(the_same_tokenizer_in_other_bytes)
def two_swapped_vocabulary_entries(export):
    def swap(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids["~"], ids["^"] = ids["^"], ids["~"]

    export.edit_tokenizer(swap)


@fault(the_same_tokenizer_in_other_bytes)
def a_tokenizer_without_its_decoder(export):
    export.edit_tokenizer(lambda it: it.update(decoder=None))


@fault(the_same_tokenizer_in_other_bytes)
def a_chat_template_without_the_generation_prompt(export):
    export.edit_template("[assistant]", "")


@fault(the_same_tokenizer_in_other_bytes)
def the_wrong_end_of_text_token(export):
    edit_json(export.folder / "genai_config.json", lambda it: it["model"].update(eos_token_id=0))
