"""--webhook-url."""

from urllib.parse import urlsplit

from fr_agent.context import Context
from fr_agent.export.notify.failures import Notifier
from fr_agent.export.notify.post import post


class Webhook(Notifier):
    name = "webhook"

    def send(self, event: str, body: bytes) -> bool | None:
        url = self._settings.webhook_url
        # In a channel, a confirmation would be a second message that says nothing new.
        if event == "confirmed" and urlsplit(url).hostname == "hooks.slack.com":
            return None
        return post(url, body, self.stopping)


def webhook(context: Context) -> Webhook | None:
    return Webhook(context) if context.settings.webhook_url else None
