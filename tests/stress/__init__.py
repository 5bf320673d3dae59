"""A seeded job that forks, collects, starts threads and is suspended, under a hurried hook."""
