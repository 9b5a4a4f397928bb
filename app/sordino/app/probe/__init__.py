"""`sordino probe`: an operator's audit of their own deployment. docs/probe.md has the method."""
