"""The shipped Prometheus rules and dashboard."""

import yaml

from tests.servers.prometheus import RULES

ALL_RULES = [
    rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
]
