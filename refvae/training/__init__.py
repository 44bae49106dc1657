"""Running the procedure and its minibatch form, and keeping the results."""
