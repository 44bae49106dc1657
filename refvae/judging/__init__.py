"""The one judge. It turns `Measurements` into a report, and knows nothing of where they came from."""
