"""The parts behind `fr_agent.export.page`."""
