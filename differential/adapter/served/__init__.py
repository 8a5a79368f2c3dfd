"""The served driver: SGLang's real Scheduler, built from launch flags and stepped round by round."""
