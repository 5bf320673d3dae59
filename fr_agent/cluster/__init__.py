"""Jobs that span nodes. docs/architecture.md lists what each module does."""
