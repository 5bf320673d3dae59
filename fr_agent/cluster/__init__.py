"""Many daemons: how a job's nodes meet, and how one reader follows, asks and joins them."""
