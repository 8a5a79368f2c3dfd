"""Everything that imports SGLang. An upstream API change is mended here and nowhere else."""
