"""The recovery layer: the only code that reconnects, redeclares or sends again."""
