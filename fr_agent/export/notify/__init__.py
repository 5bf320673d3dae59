"""Outputs that tell people and programs of a failure: a webhook, a program and Alertmanager."""
