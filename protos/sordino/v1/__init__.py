"""The wire format of `sordino.v1.InferenceService`."""
