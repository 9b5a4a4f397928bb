"""Every tenant and key: the config's, joined with those made at run time.

The config wins on the settings of a tenant that it names. The directory wins on suspension,
revocation and expiry.
"""

import json
import time
from dataclasses import dataclass, field, replace

from sordino.app.tenancy.credentials import Holder
from sordino.app.tenancy.policy import TenancySpec, TenantPolicy
from sordino.metering.directory import AdapterEntry, Directory, KeyEntry, TenantEntry
from sordino.metering.keys import key_id

_NO_ENTRY = TenantEntry()


@dataclass
class Registry:
    spec: TenancySpec
    directory: Directory
    sums: dict[str, tuple[TenancySpec, object, float]] = field(default_factory=dict)  # a cache

    def entry(self, name: str) -> TenantEntry | None:
        """None if there is no such tenant."""
        entry = self.directory.tenants.get(name, _NO_ENTRY)
        if name in self.spec.tenants:
            is_removed = entry.state == "removed"
            return replace(entry, state="active", template=None) if is_removed else entry
        return entry if entry.stands_on_template else None

    def policy(self, name: str, entry: TenantEntry) -> TenantPolicy | None:
        """None if the config no longer has its template."""
        if (policy := self.spec.tenants.get(name)) is None:
            if entry.template is None or entry.template not in self.spec.templates:
                return None
            made = self.spec.templates[entry.template].tenant(name, json.loads(entry.overrides))
            policy = replace(made, template=entry.template)
        if not (entry.generation or entry.granted_microbits or entry.adapters):
            return policy
        added = tuple(each for each in entry.adapters if self.can_serve(policy, each))
        return replace(
            policy,
            generation=entry.generation,
            granted_microbits=entry.granted_microbits,
            adapters=policy.adapters + added,
        )

    def can_serve(self, tenant: TenantPolicy, added: AdapterEntry) -> bool:
        """A config that came after it may have changed its pool, or have taken its name."""
        pool = self.spec.adapter_pools.get(added.pool)
        fits = pool and pool.model == added.model and added.rank <= pool.limits.max_rank
        is_named = any(each.name == added.name for each in tenant.adapters)
        return bool(fits) and added.pool in tenant.pools and not is_named

    def names(self) -> list[str]:
        made = self.directory.tenants.items()
        present = (name for name, entry in made if entry.stands_on_template)
        return sorted({*self.spec.tenants, *present})

    def holder(self, key_sha256: str) -> Holder | None:
        """Whose the key is, if it may be used now."""
        entry = self.directory.keys.get(key_id(key_sha256))
        if entry and not (entry.sha256 == key_sha256 and entry.is_live(time.time())):
            return None
        return self.spec.keys.get(key_sha256) or (self.issued_to(entry) if entry else None)

    def issued_to(self, key: KeyEntry) -> Holder | None:
        """None for a key that only the config could vouch for, or whose holder is gone."""
        if key.generation is None:
            return None
        if key.service is not None:
            return Holder("service", key.service) if key.service in self.spec.services else None
        tenant = self.entry(key.tenant or "")
        is_same = tenant is not None and tenant.generation == key.generation
        return Holder("tenant", key.tenant or "") if is_same else None
