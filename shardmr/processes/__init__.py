"""Child processes that run the user's code, and how code and samples get to them."""
