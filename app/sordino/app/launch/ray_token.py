"""Refuses a Ray cluster that runs anybody's code."""

import ray
from ray._private.authentication.authentication_utils import is_token_auth_enabled

from sordino.app.protocol.errors import SetupError

_HEAD = "node:__internal_head__"


def require_rays_token() -> None:
    """Ask the head, since one with no token also lets in a client that offers one.

    A head that has a token admits no node without it.
    """
    ask = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(is_token_auth_enabled)
    if not ray.get(ask.remote()):
        raise SetupError(
            "This Ray cluster asks for no token, so whoever reaches a node's ports can run code "
            "there and read every tenant's prompts. Start each node with RAY_AUTH_MODE=token and "
            "the same RAY_AUTH_TOKEN, and set both here. For KubeRay, write "
            "`authOptions: {mode: token}`."
        )
