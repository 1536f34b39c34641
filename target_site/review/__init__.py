"""`target review`: a local server and browser viewer in which a reader accepts, rejects or edits results."""
