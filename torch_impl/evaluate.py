"""python -m torch_impl.evaluate --help"""

from common.evaluation.main import main
from torch_impl.engine import ENGINE

if __name__ == "__main__":
    main(ENGINE)
