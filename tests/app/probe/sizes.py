"""The probe's `size` channel alone, and targets whose calls turn padding off."""

from sordino.app.probe.audit import audit_server
from sordino.app.probe.channels import channels
from sordino.app.probe.grpc_target import GrpcTarget
from sordino.app.probe.openai_target import OpenAiTarget
from sordino.app.probe.trials import Bench, Settings


class OptingOutOverHttp(OpenAiTarget):
    def _body(self, ask):
        return super()._body(ask) | {"stream_options": {"include_obfuscation": False}}


class OptingOutOverGrpc(GrpcTarget):
    def __init__(self, *args):
        def opting_out(request, **options):
            request.include_obfuscation = False
            return generate(request, **options)

        super().__init__(*args)
        generate, self._stub.Generate = self._stub.Generate, opting_out


async def probe_sizes(target, address, model, keys, samples):
    victim, observer = (target(address, model, key) for key in keys)
    settings = Settings(samples=samples)
    chosen = {"size": channels(settings)["size"]}
    try:
        report = await audit_server(Bench(victim, observer, settings), chosen, lambda *_: None)
    finally:
        await victim.close()
        await observer.close()
    return report["channels"]["size"]
