"""One voice on one route."""

from ...inference.case import InferenceCase
from ...inference.parity import InferenceParity
from .cancellation import VoiceCancellation, cancel_speech
from .parity import excuse_rounding


class VoiceCase(InferenceCase):
    async def check_cancellation(self) -> VoiceCancellation:
        return await cancel_speech(await self.model(), self.least_snr_db)

    async def check_parity(self) -> InferenceParity:
        parity = await super().check_parity()
        excuse_rounding(parity, answers_are_the_devices=not self.loader.quantises)
        return parity
