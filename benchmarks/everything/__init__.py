"""Every public function and the command, beside the best alternative, each in a fresh process."""
