"""Problems whose candidates are listed: rows of fixed classes, and candidate lists."""
