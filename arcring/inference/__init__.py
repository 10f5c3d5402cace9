"""Answers from a plain, unsharded model: generation under many views, voting, rescoring and adaptation."""
