"""The real worker, with the patch of runtimes.py that the variable CATALOGUE_PATCH names."""

import os
from types import SimpleNamespace

from edge_harness.worker import serve
from edge_harness.worker.runtimes.ort.decoder import BoundSlot, Decoder
from edge_harness.worker.text.request import Request
from edge_harness.worker.text.scheduler import Scheduler
from integration.catalogue import runtimes

worker = SimpleNamespace(Slot=BoundSlot, Decoder=Decoder, Request=Request, Scheduler=Scheduler)
getattr(runtimes, os.environ["CATALOGUE_PATCH"])(worker)
serve.main()
