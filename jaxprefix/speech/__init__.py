"""Speech: audio, units, grammars, the losses on them, the recognizer and its file formats."""
