"""The parent of the modules that `import_file` makes.

A spawned process imports it when it unpickles an object of a user's class, and so gets the file of that class.
"""

from .user_code import import_inherited

import_inherited()
