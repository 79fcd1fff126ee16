"""Every plot and annotated image that the commands write. No framework is imported."""
