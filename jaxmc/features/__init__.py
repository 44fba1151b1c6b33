"""How the feature vectors are stored. Private: `make_problem` chooses the storage."""
