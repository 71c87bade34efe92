"""Faults of a runtime. Each function runs inside the real ONNX Runtime worker, and patches it."""

import time

import numpy as np

from tests.support.patching import after, before, replaces

from .entries import faults_of

fault = faults_of("runtime")


def after_each_step(worker, action):
    """Call `action` with the slot, and its KV cache as arrays of (head, position, channel)."""
    after(
        worker.Slot,
        "feed",
        lambda slot: action(slot, [it.numpy()[0] for it in slot._cache.values()]),
    )


def change_logits(worker, change):
    @replaces(worker.Request, "choose")
    def _(original, request, logits):
        return original(request, change(request, logits.copy()))


# The KV cache


def garbage_in_the_unused_cache(worker):
    def scribble(slot, cache):
        for layer in cache:
            layer[:, slot.position : slot.position + 64] = 9

    after_each_step(worker, scribble)


@fault(garbage_in_the_unused_cache)
def a_stale_kv_block(worker):
    def keep_old_block(slot, cache):
        if slot.position >= 32:
            vars(slot).setdefault("block", cache[0][:, 16:32].copy())
            cache[0][:, 16:32] = slot.block

    after_each_step(worker, keep_old_block)


@fault(garbage_in_the_unused_cache)
def a_cache_that_wraps_at_3072(worker):
    def wrap(slot, cache):
        for layer in cache if slot.position > 3072 else ():
            layer[:, : slot.position - 3072] = layer[:, 3072 : slot.position]

    after_each_step(worker, wrap)


@fault(garbage_in_the_unused_cache)
def a_4_bit_cache_that_nobody_asked_for(worker):
    def quantise(slot, cache):
        for layer in cache:
            layer[:, slot.position - 1] = np.round(layer[:, slot.position - 1] * 2) / 2

    after_each_step(worker, quantise)


@fault(garbage_in_the_unused_cache)
def slots_that_share_one_cache(worker):
    buffers = {}

    @replaces(worker.Decoder, "empty_cache")
    def _(original, decoder, length):
        return buffers.setdefault(length, original(decoder, length))


# Positions and scheduling


def uneven_steps(worker):
    """Wait before some steps, and send every token in a chunk of its own."""
    before(worker.Slot, "feed", lambda slot: slot.position % 50 or time.sleep(0.01))
    worker.Request.chunk_is_due = lambda request: True


@fault(uneven_steps)
def a_mask_that_is_off_by_one_in_decode(worker):
    @replaces(worker.Request, "step")
    def _(original, request, slot, chunk_tokens):
        slot.position -= request.generated == 1
        return original(request, slot, chunk_tokens)


@fault(uneven_steps)
def a_token_lost_between_prefill_chunks(worker):
    def skip(request):
        request._prefilled += 0 < request._prefilled < len(request.prompt) - 1

    before(worker.Request, "step", skip)


@fault(uneven_steps)
def a_long_prompt_cut_in_silence(worker):
    after(worker.Request, "__post_init__", lambda it: setattr(it, "prompt", it.prompt[-1024:]))


@fault(uneven_steps)
def a_cancelled_slot_that_is_not_reset(worker):
    uneven_steps(worker)  # At full speed, the tiny model can finish before the cancel arrives.

    @replaces(worker.Scheduler, "_finish")
    def _(original, scheduler, request):
        slot = scheduler._running.get(request)
        position = slot and slot.position
        original(scheduler, request)
        if slot and request.finish_reason == "cancelled":
            slot.position = min(position, 64)


@fault(uneven_steps)
def tokens_that_go_to_the_other_request(worker):
    latest = {}

    @replaces(worker.Request, "add")
    def _(original, request, token):
        others = [it for it in latest if it is not request and not it.finish_reason]
        latest[request] = token
        original(request, latest[others[0]] if others else token)


@fault(uneven_steps)
def a_token_lost_when_a_paused_stream_resumes(worker):
    @replaces(worker.Scheduler, "acknowledge")
    def _(original, scheduler, stream, chunks):
        if (request := scheduler._find(stream)) and not request.can_step:
            request._last_token = 0
        original(scheduler, stream, chunks)


# Logits


def shifted_logits(worker):
    change_logits(worker, lambda request, logits: logits.astype(np.float64) + 100)


@fault(shifted_logits)
def float16_overflow_in_the_logits(worker):
    change_logits(worker, lambda request, logits: np.float16(logits * 20_000))


@fault(shifted_logits)
def a_repetition_penalty_left_on(worker):
    def penalise(request, logits):
        logits[request.prompt] /= 1.1
        return logits

    change_logits(worker, penalise)


@fault(shifted_logits)
def sampling_where_greedy_was_asked_for(worker):
    random = np.random.default_rng(0)
    change_logits(worker, lambda request, logits: logits + 0.1 * random.gumbel(size=logits.shape))


@fault(shifted_logits)
def the_tail_of_the_vocabulary_cut_off(worker):
    change_logits(worker, lambda request, logits: logits[:240])


@fault(shifted_logits, outcome="passed")
def a_temperature_that_is_ignored(worker):
    after(worker.Request, "__post_init__", lambda request: setattr(request, "_random", None))
