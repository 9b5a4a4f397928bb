"""Who may call, as whom, and the changes that an operator makes to that at run time."""
