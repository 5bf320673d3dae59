"""Where facts about ranks come from, besides the hook."""
