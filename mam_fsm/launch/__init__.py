"""Programs that run as jobs: a script under a job that it drives, and the governor's spawns."""
