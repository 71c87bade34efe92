"""Feature extraction: a text encoder whose answer is one vector."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...models.files import ModelFiles
from ...models.task_model import TaskModel
from ...worker.wire.tensors import Array, Tensors
from ..inference.accuracy import Grader
from ..inference.data import Dataset, TextLines, text_sample
from ..inference.task import InferenceTask
from .cosine import CosineGrader
from .options import embedding_options

_WORKER = "tasks.embedding"
_ENCODERS = ("mpnet", "distilbert", "modernbert")  # Those that have no type_vocab_size.
_VOCABULARY_IN_RESERVE, _BYTES_PER_TOKEN = 30_000, 1800


class FeatureExtraction(InferenceTask):
    name = "feature-extraction"
    takes, gives = "text", "an embedding"
    processor = f"{_WORKER}:TextProcessor"
    program = f"{_WORKER}:Embed"
    torch_parts = f"{_WORKER}:encoder_parts"
    source_model = f"{_WORKER}:SourceEmbedder"
    config_files = (
        *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "vocab.txt"),
        *("vocab.json", "merges.txt", "sentencepiece.bpe.model", "spiece.model"),
    )
    built_in_data = Path(__file__).with_name("samples") / "texts.txt"
    accuracy_metrics = ("cosine", "recall_at_10")

    def recognises_config(self, config: Mapping[str, Any]) -> bool:
        """Recognise an encoder of BERT's kind, without a head or with its pre-training head."""
        is_encoder = "type_vocab_size" in config or config.get("model_type") in _ENCODERS
        name = str(config.get("architectures")).rstrip("']")
        return is_encoder and name.endswith(("Model", "ForMaskedLM")) and "LMHead" not in name

    def options(self, files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
        return embedding_options(files, source)

    def activation_bytes(self, model: TaskModel) -> int:
        tokens = int(self.options(model.configs, model.fallback_configs)["max_tokens"])
        heads = model.size("num_attention_heads", "n_heads", default=16)
        inner = model.size("intermediate_size", "hidden_dim", default=4096)
        # Three copies of one layer's largest tensors, and as much again for the allocator.
        return 2 * 3 * 4 * tokens * (heads * tokens + inner)

    def load_bytes(self, model: TaskModel, weights: int) -> int:
        """Return a passing copy of the token table or the layers. Activations reuse its memory."""
        table_rows = model.size("vocab_size", default=0)
        layers = model.size("num_hidden_layers", "n_layers", default=12)
        layer_rows = layers * 12 * model.size("hidden_size", "dim", default=768)  # 12 squares each.
        copied = weights * max(table_rows, layer_rows) // (table_rows + layer_rows)
        return max(0, copied - self.activation_bytes(model))

    def sessions_per_graph(self, model: TaskModel) -> int:
        return len(self.options(model.configs, model.fallback_configs)["buckets"])

    def processor_bytes(self, model: TaskModel) -> int:
        more = max(0, model.size("vocab_size", default=250_000) - _VOCABULARY_IN_RESERVE)
        return super().processor_bytes(model) + more * _BYTES_PER_TOKEN

    def open_data(self, path: Path, model: TaskModel) -> Dataset:
        return TextLines(path)

    def to_sample(self, value: Any) -> Tensors:
        return text_sample(value)

    def largest_samples(self, model: TaskModel) -> list[Tensors]:
        """Return a text for each bucket. Each word is a token, and two more mark the ends."""
        *smaller, largest = self.options(model.configs, model.fallback_configs)["buckets"]
        return [text_sample("a " * words) for words in (*(it // 2 for it in smaller), largest)]

    def present(self, answer: Tensors, model: TaskModel) -> Array:
        return answer["embedding"]

    def grader(self, model: TaskModel, data: Dataset) -> Grader:
        return CosineGrader()
