---
# Importing this entry point makes the role's variables and defaults visible to the play.
[]
