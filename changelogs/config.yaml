---
# For antsibull-changelog. A change that users notice gets a file in fragments/.
title: fleetops.vllm
changes_file: changelog.yaml
changes_format: combined
keep_fragments: false
notesdir: fragments
