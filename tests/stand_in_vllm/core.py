"""vLLM's engine core: it loads a scheduler class, and has the worker execute what that plans."""

import importlib
import sys
import threading
import time
import traceback

from tests.stand_in_vllm import KV_CACHE_TOKENS, PAUSED, TOKENS_BEFORE_A_PAUSE, interface
from tests.stand_in_vllm.worker import Worker


def start(args, on_death):
    """Return the running core, or None if no class is to be loaded."""
    if args.scheduler_cls and args.flaw != "ignores-the-class":
        return Core(args, on_death)
    return None


class Core:
    def __init__(self, args, on_death):
        blocks = args.num_gpu_blocks_override or KV_CACHE_TOKENS // args.block_size
        self._worker, self._on_death = Worker(args, blocks), on_death
        self._paused = args.model / PAUSED
        # Only the class may see them, since other libraries look for a real vLLM.
        sys.modules.update(modules := interface.modules(args))
        module, _, name = args.scheduler_cls.rpartition(".")
        try:
            self.scheduler = getattr(importlib.import_module(module), name)(args, blocks)
        finally:
            for name in modules:
                del sys.modules[name]
        self._thread = threading.Thread(target=self._run, name="core", daemon=True)

    def take_a_call(self):
        """Give the scheduler a call to the API. Like vLLM's, the core sleeps until the first."""
        self.scheduler.calls += 1
        self._thread.start()

    def _run(self):
        try:
            while self.scheduler.has_requests():
                output = self.scheduler.schedule(False)
                answered = output.scheduled_cached_reqs.num_output_tokens
                while TOKENS_BEFORE_A_PAUSE in answered and self._paused.exists():
                    time.sleep(0.1)
                masks = self.scheduler.get_grammar_bitmask(output)
                self.scheduler.update_from_output(output, self._worker.execute(output, masks))
        except Exception:
            traceback.print_exc()
            self._on_death()
