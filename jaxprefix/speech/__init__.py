"""The parts of speech training and recognition: audio, tokens, grammars, losses, the recognizer and its commands."""
