"""The metrics that sum up a model's speed and quality, each with a title. The best comes first."""

SPEEDS = {
    "decode_tok_s": "Decode speed",
    "rtf": "Real-time factor",
    "samples_s": "Throughput",
    "ttft_s": "First token",
    "first_audio_s": "First audio",
    "first_output_s": "First output",
    "latency_s": "Latency",
    "prefill_tok_s": "Prefill speed",
    "combined_tok_s": "Prefill and decode speed",
    "sustained_tok_s": "Sustained speed",
    "time_s": "Time",
}
QUALITIES = {
    "kl_source": "KL from source",
    "top1_accuracy": "Top-1 accuracy",
    "wer": "Word error rate",
    "cosine": "Cosine to source",
    "top1_source": "Top-1 agreement",
    "top1_agreement": "Top-1 agreement",
    "wer_vs_reference": "WER against source",
    "recall_at_10": "Recall at 10",
}
AGAINST_LABELS = ("top1_accuracy", "wer")
"""The qualities that rank different models. The others compare a model with its own source."""
SHARES = ("top1_accuracy", "top1_source", "top1_agreement", "wer", "wer_vs_reference")
"""The metrics that are shown as percentages."""
