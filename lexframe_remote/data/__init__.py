"""The bundled calibration text, written by a language model. A line of %% ends a document."""
