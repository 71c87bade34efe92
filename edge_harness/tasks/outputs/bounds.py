"""The minimum signal-to-noise ratio of each number format."""

from ...routes.resolve import ResolvedRoute

_MIN_SNR_DB = {
    "fp32": 70.0,
    "fp16": 35.0,
    "partly quantised": 30.0,
    "bf16": 20.0,
    "int8": 20.0,
    "int4": 20.0,
    "a16w8": 15.0,
    "a16w16": 15.0,
}
COARSEST_DB = 10.0
FLOAT32_DB, COARSEST_FLOAT_DB = _MIN_SNR_DB["fp32"], _MIN_SNR_DB["bf16"]


def least_snr_db(route: ResolvedRoute, *formats: str) -> float:
    """Return the SNR bound of the least precise format, including the device's own format."""
    formats, provider = (*formats, route.float32_runs_as), route.spec.provider
    if provider and "soc_model" in provider.options:  # An emulator uses the chip's precision.
        formats = (*formats, provider.float32_runs_as)
    return min(_MIN_SNR_DB.get(each, COARSEST_DB) for each in formats)
