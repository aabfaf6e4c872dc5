"""What several kernel passes share: edits of loop nests, and facts about threads and bytes."""
