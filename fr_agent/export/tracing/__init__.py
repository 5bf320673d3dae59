"""The parts behind `fr_agent.export.traces`. Only `backend` imports OpenTelemetry."""
