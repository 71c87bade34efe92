"""What the speech tasks and their workers both need to know."""

from dataclasses import dataclass, field


@dataclass
class WhisperOptions:
    """The fields have the names that config.json and generation_config.json give them."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    """The ids after this one are the timestamps."""
    max_source_positions: int
    max_target_positions: int
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    max_initial_timestamp_index: int | None = None
    lang_to_id: dict[str, int] = field(default_factory=dict)
    task_to_id: dict[str, int] = field(default_factory=dict)
    language: str | None = None
    task: str | None = None
    forced_decoder_ids: list[tuple[int, int | None]] = field(default_factory=list)


PHONEME_BUCKETS = (128, 256, 512)
"""The sizes that a sentence's phoneme ids are padded to, on a device with static shapes.

On every device, a sentence with more ids than the last is split.
"""
