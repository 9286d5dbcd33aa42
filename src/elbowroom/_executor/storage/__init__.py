"""Where a handle's data is kept while it is off its device, and in what form."""
